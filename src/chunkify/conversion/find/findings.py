"""What a search for cases gives."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from chunkify.conversion.diagnostics import Diagnostic, ambiguity, error, note, warning

Files = dict[str, list[tuple[str, str]]]
"""For each field, its paths, each with the channel or class that it stands for, or else ''.

Paths that stand for the same one are its slices, in order.
"""


@dataclass(frozen=True)
class FoundCase:
    files: Files
    attrs: dict[str, Any] = field(default_factory=dict)
    keypoints: str | None = None
    """The file that has them."""
    member: str = ""
    """The case's name in its files, if they hold several."""

    @property
    def paths(self) -> Iterator[tuple[str, str]]:
        """Each file, with its field."""
        return ((name, path) for name, pairs in self.files.items() for _, path in pairs if path)


@dataclass(frozen=True)
class Findings:
    """The cases that were found, also those with errors."""

    cases: dict[str, FoundCase]
    diagnostics: tuple[Diagnostic, ...]
    searched: frozenset[str]
    """The folders that a search took for DICOM series, which may turn out to hold none."""
    passed_over: frozenset[str]
    """The folders in which a search met files and found no image."""
    channels: dict[str, tuple[str, ...]]
    """For a field with another store's channels, the names that they have among these files."""
    are_named: bool
    """Whether the user named the cases. Otherwise their names follow from their paths."""


@dataclass
class Search:
    """Collects the findings. It never leaves this folder."""

    cases: dict[str, Files] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    keypoint_files: dict[str, str] = field(default_factory=dict)
    searched: set[str] = field(default_factory=set)
    passed_over: set[str] = field(default_factory=set)
    channels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    are_named: bool = False
    _diagnostics: list[Diagnostic] = field(default_factory=list)
    _paths: dict[tuple[str, str, str, int | None], str] = field(default_factory=dict)
    """The path that was added for each case, field, key and slice."""

    def add(self, case: str, name: str, key: str, path: str, z: int | None = None) -> None:
        other = self._paths.get((case, name, key, z))
        if other is None:
            self._paths[case, name, key, z] = path
            self.cases.setdefault(case, {}).setdefault(name, []).append((key, path))
        elif other != path:
            self.refuse(
                case,
                f"Two files are both the {f'{name} {key}'.strip()} of case {case!r}: {other} and "
                f"{path}. Rename one, or tell them apart with {{case}} or {{channel}} in the "
                "pattern.",
            )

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
        folders = frozenset(self.searched), frozenset(self.passed_over)
        return Findings(cases, tuple(self._diagnostics), *folders, self.channels, self.are_named)
