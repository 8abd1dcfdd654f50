"""What every format gives: a header now, and slabs of voxels on request."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from chunkify.files.jpeg import Jpeg
from chunkify.geometry.boxes import Box, Shape
from chunkify.geometry.grids import Grid
from chunkify.sources.stamps import Stamp
from chunkify.spec.rules import FieldRules


@dataclass(frozen=True)
class Band:
    """One channel. Its nodata is NaN if it has none."""

    name: str | None = None
    nodata: float = math.nan
    scale: float = 1.0
    offset: float = 0.0
    nodata_declared: bool = False
    """True also where the file declares NaN."""
    holds_classes: bool = False
    """Whether it is a class layer of an image, which is never interpolated."""
    unit: str = field(default="", repr=False)
    """The unit that its file declares. It changes no value, so no fingerprint holds it."""


@dataclass(frozen=True)
class Segment:
    """A named class: the voxels of one channel that have a value, or (None) that are not 0."""

    name: str
    channel: int = 0
    value: int | None = None


@dataclass(frozen=True)
class Slab:
    """`(channels, *spatial)` values. `mask` has that shape too; None means all valid."""

    data: np.ndarray
    mask: np.ndarray | None = None
    jpeg: Jpeg | None = None
    """What a whole picture was decoded from, if that is to be stored."""

    def __getitem__(self, key: tuple[slice | list[int], ...]) -> Slab:
        return Slab(self.data[key], None if self.mask is None else self.mask[key])

    def full_mask(self) -> np.ndarray:
        return np.ones(self.data.shape, bool) if self.mask is None else self.mask


Read = Callable[[Box], Slab]


class _Cancelled(BaseException):
    """The run was stopped. Like KeyboardInterrupt, it is no fault of a source."""


class Workspace(contextlib.ExitStack):
    """The open files of one task, and where it may spill."""

    def __init__(
        self,
        scratch: str | None = None,
        stop: threading.Event | None = None,
        kept: dict[int, Any] | None = None,
    ) -> None:
        super().__init__()
        self.kept = kept
        """A cache in which readers keep slabs for the next dates. None if those do not follow."""
        self.scratch = scratch
        self._stop = stop
        self.final_checks: list[Callable[[], None]] = []

    def finish(self) -> None:
        """Read each stream to its end, where its checksum is verified."""
        while self.final_checks:
            self.final_checks.pop()()

    def check_running(self) -> None:
        if self._stop is not None and self._stop.is_set():
            raise _Cancelled


@dataclass(frozen=True, eq=False)
class Series:
    """What a label must know of the DICOM series that it was drawn on."""

    uid: str
    positions: np.ndarray
    """The world position of each original slice's first pixel."""
    nearest: tuple[int, ...]
    """The original slice at each plane of the grid."""
    is_reversed: bool = False
    """Whether the files are numbered against the order of their positions."""
    patient: tuple[str, ...] = ()
    """Digests of the patient's ID and name and of the study's UID, each '' if there is none."""


@dataclass(frozen=True)
class Question:
    """Why a file is ambiguous. It is refused, unless `--accept` names the kind."""

    kind: str
    text: str


@dataclass(frozen=True, eq=False)
class Origin:
    """What is known of the files behind some content. None of it is needed to read the pixels."""

    files: tuple[str, ...] = ()
    """Sidecars and data files, whose change is a change of the source."""
    stamps: tuple[Stamp, ...] = ()
    """The state of all the files when the header was read."""
    notes: tuple[str, ...] = ()
    questions: tuple[Question, ...] = ()
    attrs: dict[str, str] = field(default_factory=dict)
    arrays: tuple[str, ...] = ()
    """The arrays that were chosen, in a file of named arrays."""
    series: Series | None = None
    is_of_slices: bool = False
    """Whether it was stacked from the files of a `{z}` pattern."""
    orientation: int = 1
    """A picture's EXIF orientation."""
    is_turned: bool = False
    """Whether the EXIF orientation was applied."""
    has_coordinates: bool = False
    """Whether coordinates, as xarray has them, tell which way its axes run."""
    is_flipped: bool = False
    """Whether an axis is therefore read from its end."""
    is_lossy: bool = False
    rounding: float = 0.0
    """How far saving may have moved a value."""
    frame: dict[str, Any] = field(default_factory=dict)
    """How the header gave its position, so that an export can give it in the same way."""
    other_grid: Grid | None = None
    """Where ITK puts a NIfTI file, if nibabel puts it elsewhere."""
    ignored: tuple[str, ...] = ()
    """The options that were given, and that its format does not support."""
    extent: Box | None = None
    """The box around its values that are not 0, if that was looked for and there are any."""


@dataclass(frozen=True, eq=False)
class Content:
    """What a reader finds in a file: a `Source`, a `MultiCase`, `Shapes` or `Contours`.

    It pickles, and holds nothing open.
    """

    path: str
    origin: Origin = field(default=Origin(), kw_only=True)

    def noting(self, **facts: Any) -> Self:
        """Return a copy with these fields of its `origin` changed."""
        return replace(self, origin=replace(self.origin, **facts))


@dataclass(frozen=True, eq=False)
class Dates:
    """A file's axis of dates."""

    positions: Mapping[int, int]
    """The place of each time on that axis."""
    open: Callable[[int, Workspace], Read]
    """Opens the date at a position."""
    bands: tuple[Band, ...] = ()
    """The band at each position, if the dates were a raster's bands."""


@dataclass(frozen=True, eq=False)
class Source(Content):
    """Pixels on a grid, and the way to read them."""

    grid: Grid
    dtype: np.dtype
    bands: tuple[Band, ...]
    open: Callable[[Workspace], Read]
    masked: bool = False
    order: Shape = ()
    """The spatial axes from slowest to fastest in the file, if not in array order."""
    block: Shape = ()
    """The shape of the file's tiles or strips."""
    sequential: bool = False
    """Whether the file is a stream, which one task should read from start to end."""
    memory: int = 0
    """What a reader holds besides the slab, if the file cannot be read in small parts."""
    categorical: bool = False
    """Whether values are class numbers, which must never be interpolated."""
    rgb: list[int] | np.ndarray | None = None
    """A picture's channels that are red, green and blue; or its palette, as `(3, values)`."""
    segments: tuple[Segment, ...] | None = None
    class_names: dict[int, str] = field(default_factory=dict)
    jpeg_opener: object = None
    """For a JPEG file, its original `open`. A step that changes the pixels replaces `open`."""
    dates: Dates | None = None
    """The file's dates, if it has several. The other fields then describe the first."""

    @property
    def is_intact_jpeg(self) -> bool:
        return self.jpeg_opener is self.open

    def as_intact_as(self, before: Source) -> Source:
        """Mark this as an intact JPEG if `before` was one. For steps that keep the picture."""
        return replace(self, jpeg_opener=self.open) if before.is_intact_jpeg else self

    @property
    def nodata(self) -> np.ndarray:
        return np.array([band.nodata for band in self.bands], float)

    @property
    def nbytes(self) -> int:
        return math.prod(self.grid.shape) * len(self.bands) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class MultiCase(Content):
    """A file or a folder that holds several cases, by their names in it."""

    members: Mapping[str, Source]

    @property
    def first(self) -> Source:
        return next(iter(self.members.values()))


def given_options(rules: FieldRules, options: Iterable[str]) -> tuple[str, ...]:
    """Return those of some options that a field was given."""
    return tuple(option for option in options if getattr(rules, option) not in (None, ()))


def leading(sources: Sequence[Source]) -> Source:
    """Return the source whose order the others follow: a stream, if any, as its order is fixed."""
    return next((source for source in sources if source.sequential), sources[0])
