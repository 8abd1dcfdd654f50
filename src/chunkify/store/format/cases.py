"""What a store records of each case."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from chunkify.geometry.grids import Grid
from chunkify.numeric.digests import digest
from chunkify.spec.dates import Date
from chunkify.store.format.units import Unit

_HIDDEN = "digest://"


@dataclass(frozen=True)
class Provenance:
    """Where a case came from."""

    files: dict[str, list[tuple[str, str]]]
    """For each field, its files: the channel or class that each stands for, and its path."""
    grids: dict[str, Grid]
    """The source's own grid, for each field that was moved to another."""
    fingerprints: tuple[str, ...]
    size: int
    regridded: bool
    """Whether the first field's indexes are no longer those of its file."""
    member: str = ""
    """The case's name in its files, if they hold several."""
    frames: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each field, the forms, codes and units in which its header gave its position."""
    segments: dict[str, list[str]] = field(default_factory=dict)
    """For each optional label with named classes, those that the case's files have."""
    shared_size: int = 0
    """The part of `size` that an earlier case has too."""
    predicted_from: list[str] = field(default_factory=list)
    """In a prediction that has no `Inputs`: the source files of the case that was read."""
    patient: int = 0
    """A number from 1 that the cases of one DICOM patient share. It says nothing of who that is."""
    is_unmatched: bool = False
    """Whether its patient could not be compared with an earlier case's, whose files were gone."""
    crop: Grid | None = None
    """The part of the first image's grid that `--crop nonzero` kept."""
    reference: Grid | None = None
    """In a store with dates: the files' grid from which the case's own was made."""

    @property
    def unshared_size(self) -> int:
        return self.size - self.shared_size

    @property
    def paths(self) -> list[str]:
        return [path for pairs in self.files.values() for _, path in pairs]

    @property
    def is_hidden(self) -> bool:
        """Whether digests stand for its paths, which might name a patient."""
        return any(path.startswith(_HIDDEN) for path in self.paths)

    def with_paths(self, change: Callable[[str], str]) -> Provenance:
        files = {
            name: [(key, change(path)) for key, path in pairs] for name, pairs in self.files.items()
        }
        return replace(self, files=files)


def hidden_path(path: str) -> str:
    """Return a digest that stands for a path, which might name a patient."""
    return path if path.startswith(_HIDDEN) else _HIDDEN + digest(path)


@dataclass(frozen=True)
class CaseHeader:
    """What is known of a case before its voxels are written."""

    name: str
    grid: Grid
    attrs: dict[str, Any]
    provenance: Provenance
    bands: dict[str, np.ndarray]
    """For each field, a `BAND` record for each channel."""
    keypoints: np.ndarray | None = field(default=None, kw_only=True)
    """`(keypoints, axes)` indexes, for the first of the schema's keypoints or for all."""
    date: Date | None = field(default=None, kw_only=True)
    """Set if this is one date of a case. It then has only the fields with dates."""


@dataclass(frozen=True)
class CaseRecord(CaseHeader):
    """A case's row of the index."""

    unit: Unit
    slot: int
    totals: dict[str, np.ndarray]
    """For each image its moments, and for each label `(class, count)` rows.

    `FIELD/jpeg` has a JPEG's length, and the EXIF orientation that it is turned by.
    """
