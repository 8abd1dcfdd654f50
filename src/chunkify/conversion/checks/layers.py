"""Find the image channels that look like classes, and that resampling would blend."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, ambiguity
from chunkify.conversion.inspect.parts import sources_of
from chunkify.errors import SourceError, listing
from chunkify.geometry.boxes import box_at
from chunkify.sources.ops.values import is_valid
from chunkify.sources.source import Source, Workspace

_FEW_CLASSES = 12
_MOST_CLASSES = 40
_SAMPLED_EDGE = {1: 4096, 2: 512, 3: 96}
_SAMPLED_CASES = 4


@dataclass
class _Sample:
    values: set[float] = field(default_factory=set)
    voxels: int = 0
    repeats: int = 0
    """The voxels that equal their neighbour."""

    def looks_like_classes(self, fewest: int) -> bool:
        count = len(self.values)
        if not fewest <= count <= min(_MOST_CLASSES, self.voxels / 4):
            return False
        is_sparse = max(self.values) - min(self.values) > 2 * count
        is_distinct = count <= _FEW_CLASSES or is_sparse or self.repeats > 0.8 * self.voxels
        return is_distinct and all(value % 1 == 0 for value in self.values)


def blended_classes(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse to interpolate a channel that looks like classes. Only a new store is checked."""
    images = subject.schema.images
    if not subject.is_new or any(subject.spec.fields[f.name].is_inherited for f in images):
        return
    channels = sum(len(image.channels) for image in images)
    cases = [case for case in subject.fresh if case.blended]
    if subject.schema.kind != "raster" and channels == 1:  # A lone volume is a scan.
        return
    samples: dict[tuple[str, str], _Sample] = {}
    for case in cases[:: len(cases) // _SAMPLED_CASES + 1]:
        fields = {s.path: f.name for f in images for s in sources_of(case.parts[f.name])}
        for source in case.blended:
            with contextlib.suppress(SourceError):  # The conversion reports it.
                _add_samples(samples, fields[source.path], source)
    # Two values in a lone image are more likely a pattern, or a scanned page.
    found = [key for key in samples if samples[key].looks_like_classes(2 if channels > 1 else 3)]
    if found and not (len(found) == channels > 1):
        names = [name if len(images) == 1 else f"{image}:{name}" for image, name in found]
        text = (
            f"{listing(names)} has few values, as classes do, and resampling would blend them. Add "
            f"--categorical {','.join(names)}; or --interpolation linear, if they are amounts."
        )
        yield ambiguity(None, text)


def _add_samples(samples: dict[tuple[str, str], _Sample], image: str, source: Source) -> None:
    """Sample the middle of each of a source's channels."""
    size = np.minimum(source.grid.shape, _SAMPLED_EDGE[source.grid.ndim])
    box = box_at(((source.grid.shape - size) // 2).tolist(), size.tolist())
    with Workspace() as workspace:
        slab = source.open(workspace)(box)
    for band, data, valid in zip(source.bands, slab.data, is_valid(source, slab), strict=True):
        if not band.holds_classes:
            sample = samples.setdefault((image, str(band.name)), _Sample())
            values = data[valid]
            sample.values.update(np.unique(values)[: _MOST_CLASSES + 1].tolist())
            sample.voxels += len(values)
            sample.repeats += int(np.count_nonzero(values[1:] == values[:-1]))
