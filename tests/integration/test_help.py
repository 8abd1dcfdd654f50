"""`help()` is enough: every public name describes its arguments, and its example runs."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, convert

import chunkify
from chunkify.cli.main import main
from chunkify.cli.phantoms import write_phantoms

pytest.importorskip("torch")
import chunkify.torch

MADE_BY_CHUNKIFY = (chunkify.Store, chunkify.Case, chunkify.Field, chunkify.Setup)


def public_items():
    for module in (chunkify, chunkify.augment, chunkify.torch):
        for name in module.__all__:
            item = getattr(module, name)
            if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
                yield pytest.param(item, id=name)
                members = vars(item) if inspect.isclass(item) else ()
                for member in members:
                    if not member.startswith("_") and inspect.isroutine(getattr(item, member)):
                        yield pytest.param(getattr(item, member), id=f"{name}.{member}")


@pytest.mark.parametrize("item", list(public_items()))
def test_each_argument_is_described_and_the_example_runs(item):
    text = inspect.cleandoc(item.__doc__)
    section = re.search(r"^Args:\n(.*?)\n\n", text, re.DOTALL | re.MULTILINE)
    described = re.findall(r"^    (\w+): ", section[1], re.MULTILINE) if section else []
    arguments = () if item in MADE_BY_CHUNKIFY else inspect.signature(item).parameters
    assert sorted(described) == sorted(set(arguments) - {"self"})
    assert "docs/" not in text

    if item is chunkify.Loader.keras:
        pytest.importorskip("keras")
    write_phantoms(Path(), 4, (24, 32, 32))
    Path("a.csv").write_text("case,site\nct_0,north\nct_1,south\nct_2,north\nct_3,south\n")
    patterns = {"image": "images/{case}.nrrd", "label": "masks/{case}_seg.nrrd"}
    convert(output="ct.zarr", patch=16, attrs="a.csv", **patterns)
    example = doctest.DocTestParser().get_doctest(text, {"chunkify": chunkify}, "", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_the_two_loaders_have_the_same_defaults():
    ours, theirs = (
        {
            name: parameter.default
            for name, parameter in inspect.signature(loader).parameters.items()
        }
        for loader in (chunkify.Loader, chunkify.torch.PatchLoader)
    )
    assert theirs == ours | {"device": None}


def test_convert_shows_the_usual_options_first_and_each_option_once():
    text = cli("convert", "--help").stdout
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
    flags = [option.opts[-1] for option in main.commands["convert"].params]
    assert sorted(listed) == sorted(["--help", *(flag for flag in flags if flag.startswith("--"))])
    assert listed[:4] == ["--output", "--patch", "--image", "--label"]
    assert text.count("SOURCES]") == 1


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("Add --nodata 0, or --skip-bad.", "Add nodata=0, or skip_bad=True."),
        ("--patch cannot be 'a'.", "patch= cannot be 'a'."),
        ("Use --resize or --codec jpeg.", "Use resize= or codec='jpeg'."),
        (
            "Give --optional label, or --array label:seg.",
            "Give optional='label', or array='label:seg'.",
        ),
        ("Add --overwrite too (--case-axis N).", "Add overwrite=True too (case_axis=N)."),
        (
            "Run `chunkify verify --sources` on a--b/--c.tif.",
            "Run `chunkify verify --sources` on a--b/--c.tif.",
        ),
    ],
)
def test_pythons_messages_name_arguments(flags, arguments):
    assert str(chunkify.UsageError(flags)) == arguments


def test_the_command_names_flags_where_python_names_arguments():
    np.save("a.npy", np.ones((4, 4)))
    assert "such as --patch 96." in cli("convert", "a.npy", "-o", "s.zarr").stderr
    with pytest.raises(chunkify.UsageError, match=r"such as patch=96\."):
        chunkify.convert("a.npy", "s.zarr")
