"""What a search for cases gives."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from chunkify.conversion.diagnostics import Diagnostic, ambiguity, error, note, warning
from chunkify.spec.dates import Date

Files = dict[str, list[tuple[str, str]]]
"""For each field, its paths, each with the channel or class that it stands for, or else ''.

Paths that stand for the same one are its slices in order, its tiles or its dates.
"""


@dataclass(frozen=True)
class FoundCase:
    files: Files
    attrs: dict[str, Any] = field(default_factory=dict)
    keypoints: str | None = None
    """The path of its file of keypoints."""
    member: str = ""
    """The case's name in its files, if they hold several."""
    date: Date | None = None
    """Set if this is one date of a case."""

    @property
    def paths(self) -> Iterator[tuple[str, str]]:
        """Each file, with its field."""
        return ((name, path) for name, pairs in self.files.items() for _, path in pairs if path)


@dataclass(frozen=True)
class Findings:
    """The cases that were found, including those with errors."""

    cases: dict[str, FoundCase]
    diagnostics: tuple[Diagnostic, ...]
    searched: frozenset[str]
    """The folders that a search took for DICOM series, which may turn out to hold none."""
    passed_over: frozenset[str]
    """The folders in which a search met files and found no image."""
    channels: dict[str, tuple[str, ...]]
    """For each field that follows `--like`, what these files call that store's channels."""
    are_named: bool
    """Whether the user named the cases. Otherwise their names follow from their paths."""
    times: dict[tuple[str, str], int]
    """What `{time}` stood for, by field and path."""
    tiled: frozenset[str]
    """The fields whose pattern found several files for the same case, channel and date."""
    shared_tiles: Files
    """The files of patterns such as `cover/*.tif`. Each case gets those that it touches."""


@dataclass
class Search:
    """The `Findings` while they are being collected. Only the modules of `find/` use it."""

    cases: dict[str, Files] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    keypoint_files: dict[str, str] = field(default_factory=dict)
    searched: set[str] = field(default_factory=set)
    passed_over: set[str] = field(default_factory=set)
    channels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    are_named: bool = False
    times: dict[tuple[str, str], int] = field(default_factory=dict)
    tiled: set[str] = field(default_factory=set)
    shared_tiles: Files = field(default_factory=dict)
    stored_cases: Mapping[str, str] = field(default_factory=dict)
    """The case that each of a store's source files belongs to."""
    _diagnostics: list[Diagnostic] = field(default_factory=list)
    _paths: dict[tuple[object, ...], str] = field(default_factory=dict)
    """The first path that was added for each case, field, key, slice and time."""

    def add(
        self,
        case: str,
        name: str,
        key: str,
        path: str,
        z: int | None = None,
        may_be_tile: bool = False,
    ) -> None:
        place = case, name, key, z, self.times.get((name, path))
        if (other := self._paths.get(place)) == path:
            return
        if other and not may_be_tile:
            self.refuse(case, two_files(f"{name} {key}".strip(), f"case {case!r}", other, path))
            return
        if other:
            self.tiled.add(name)
        self._paths.setdefault(place, path)
        self.cases.setdefault(case, {}).setdefault(name, []).append((key, path))

    def refuse(self, case: str | None, text: str) -> None:
        self._diagnostics.append(error(case, text))

    def question(self, case: str | None, text: str, kind: str = "") -> None:
        self._diagnostics.append(ambiguity(case, text, kind))

    def warn(self, text: str) -> None:
        self._diagnostics.append(warning(text))

    def note(self, text: str) -> None:
        self._diagnostics.append(note(text))

    def findings(self, fields: list[str]) -> Findings:
        cases = {
            case: FoundCase(
                {name: files.get(name, []) for name in fields},
                self.attrs.get(case, {}),
                self.keypoint_files.get(case),
            )
            for case, files in self.cases.items()
        }
        return Findings(
            cases,
            tuple(self._diagnostics),
            frozenset(self.searched),
            frozenset(self.passed_over),
            self.channels,
            self.are_named,
            self.times,
            frozenset(self.tiled),
            self.shared_tiles,
        )


def two_files(what: str, case: str, first: str, second: str) -> str:
    return (
        f"Two files are both the {what} of {case}: {first} and {second}. Rename one, or tell them "
        "apart with {case}, {channel} or {time} in the pattern."
    )
