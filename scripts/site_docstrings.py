"""A griffe extension. The site shows the docstrings of `help()`, which are completed on import."""

import inspect
import pkgutil
import re

import griffe

MADE_BY_CHUNKIFY = "Store", "Case", "Field", "Setup"


class AsInHelp(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring is None or not (obj.is_class or obj.is_function):
            return
        if re.search(r"^\s*\{[a-z ]+\}$", obj.docstring.value, re.MULTILINE):
            obj.docstring.value = inspect.getdoc(pkgutil.resolve_name(obj.path))
        # Only under this title does griffe take prompts for code.
        obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")

    def on_class_members(self, *, cls, **_):
        if cls.name in MADE_BY_CHUNKIFY:  # Their constructors are not public.
            cls.members.pop("__init__", None)
