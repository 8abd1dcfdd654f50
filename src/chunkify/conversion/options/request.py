"""One call of `convert`, with every option parsed."""

import shlex
from dataclasses import dataclass, field
from typing import Any

from chunkify.conversion.options.declarations import flag
from chunkify.errors import without_secrets
from chunkify.files.urls import is_whole
from chunkify.runtime.resources import usable_cores
from chunkify.spec.roles import Role
from chunkify.spec.rules import StoreSpec

SETUP_PREFIX = "setup://"


@dataclass(frozen=True)
class Request:
    """Which files to convert, and how to run. Paths are absolute."""

    output: str
    roles: dict[str, Role]
    patterns: dict[str, str]
    """Each field's pattern or, with a manifest, its columns. Loose `sources` have none."""
    rules: dict[str, Any]
    """The options that were given for the `StoreSpec`. Only `resolve` applies them."""
    sources: tuple[str, ...] = ()
    dataset: str | None = None
    """The `dataset.json` that names the files of the fields `image` and `label`."""
    arrays: dict[str, Any] = field(default_factory=dict)
    """The arrays in memory, by the names that stand for their paths."""
    keypoints: str | None = None
    keypoint_coords: str | None = None
    manifest: str | None = None
    case_column: str | None = None
    attrs: tuple[str, ...] = ()
    like: str | None = None
    like_spec: StoreSpec | None = None
    """The spec of a `Setup` in memory. `like` is then only a name for it."""
    accept: tuple[str, ...] = ()
    stack: str = "auto"
    workers: int | None = None
    memory: int | None = None
    scheduler: Any = None
    part: tuple[int, int] | None = None
    skip_bad: bool = False
    prune: bool = False
    repair: bool = False
    overwrite: bool = False
    dry_run: bool = False
    quiet: bool = False

    @property
    def threads(self) -> int:
        return self.workers or usable_cores()

    def command(self) -> str:
        """Return the command that finishes this conversion. The store knows the rules itself."""
        arguments = [("-o", self.output)]
        for name, pattern in self.patterns.items():
            role = self.roles[name].name
            arguments.append((flag(role), pattern if name == role else f"{name}={pattern}"))
        for key in ("keypoints", "keypoint_coords", "manifest", "case_column"):
            if value := getattr(self, key):
                arguments.append((flag(key), value))
        arguments += [("--attrs", path) for path in self.attrs]
        arguments += [("--accept", kind) for kind in self.accept]
        if self.stack != "auto":
            arguments.append(("--stack", self.stack))
        words = [self.dataset] if self.dataset else list(self.sources)
        words += [word for pair in arguments for word in pair]
        if self.skip_bad:
            words.append("--skip-bad")
        names = [*words, *self.patterns.values()]
        if self.arrays or not all(map(_can_be_typed, names)):
            return "the command or call that began it, without --part"
        return shlex.join(["chunkify", "convert", *words])


def _can_be_typed(word: str) -> bool:
    return word.isprintable() and word == without_secrets(word) and is_whole(word)
