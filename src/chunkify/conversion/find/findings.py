"""What a search for cases gives."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from chunkify.spec.roles import Role

Files = dict[str, list[tuple[str, str]]]
"""For each field, its paths, each with the channel or class that it stands for, or else ''.

Paths that stand for the same one are its slices, in order.
"""


@dataclass
class Findings:
    """The cases that were found, and all that is wrong with them."""

    roles: dict[str, Role]
    cases: dict[str, Files] = field(default_factory=dict)
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)
    members: dict[str, str] = field(default_factory=dict)
    """For a case that is one of several in its files, its name there."""
    searched: set[str] = field(default_factory=set)
    """The folders that a search took for DICOM series, which may turn out to hold none."""
    passed_over: set[str] = field(default_factory=set)
    """The folders in which a search met files and found no image."""
    dataset: dict[str, Any] | None = None
    """What a `dataset.json` says of the channels and classes."""
    keypoint_files: dict[str, str] = field(default_factory=dict)
    problems: list[tuple[str | None, str]] = field(default_factory=list)
    """Each with the case that it spoils, or None if it spoils the whole run."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    _paths: dict[tuple[str, str, str, int | None], str] = field(default_factory=dict)
    """The path that was added for each case, field, key and slice."""

    def paths_of(self, cases: Iterable[str]) -> set[str]:
        fields = (pairs for case in cases for pairs in self.cases.get(case, {}).values())
        return {path for pairs in fields for _, path in pairs if path}

    def add(self, case: str, name: str, key: str, path: str, z: int | None = None) -> None:
        other = self._paths.get((case, name, key, z))
        if other is None:
            self._paths[case, name, key, z] = path
            self.cases.setdefault(case, {}).setdefault(name, []).append((key, path))
        elif other != path:
            problem = (
                f"Two files are both the {f'{name} {key}'.strip()} of case {case!r}: {other} and "
                f"{path}. Rename one, or tell them apart with {{case}} or {{channel}} in the "
                "pattern."
            )
            self.problems.append((case, problem))
