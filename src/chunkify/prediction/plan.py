"""Plan the units of the store that a prediction writes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from chunkify.geometry.boxes import Shape
from chunkify.geometry.grids import Grid
from chunkify.prediction.coverage import Coverage
from chunkify.prediction.heads import FIELD, Head
from chunkify.prediction.resampling import aligned_map
from chunkify.store.format.cases import CaseHeader, Provenance
from chunkify.store.format.index import Index
from chunkify.store.format.records import BAND
from chunkify.store.format.schema import Schema
from chunkify.store.write.layout import LayoutRequest
from chunkify.store.write.units import Member, UnitCases, group_into_units

# Aim for many small shards: parts divide work by shards, and a killed run loses open ones.
_TASKS = 64
_TASK_VOXELS = 1 << 24


@dataclass(frozen=True)
class Plan:
    index: Index
    """The index of the input store."""
    first_input: str
    on_source: bool
    head: Head
    coverage: Coverage

    @property
    def schema(self) -> Schema:
        return replace(
            self.index.schema,
            codec=self.index.schema.chunk_codec,
            fields=(self.head.spec,),
            keypoints=(),
        )

    def other_grid(self, case: int) -> Grid | None:
        """Return the source grid that a case is written on, or None for the store's grid."""
        return self.index.provenance(case).grids.get(self.first_input) if self.on_source else None

    def order(self, case: int) -> Shape:
        """For each of the store's axes, return the output grid's axis that runs along it."""
        other = self.other_grid(case)
        matrix = aligned_map(self.index.grid(case), other) if other else None
        linear = np.eye(self.index.ndim) if matrix is None else matrix[:-1, :-1]
        return tuple(np.abs(linear).argmax(axis=1).tolist())

    def units(self, run: str, generation: int, window: Shape, slow: bool) -> list[UnitCases]:
        cases = self.coverage.cases.tolist()
        headers = [self._header(case, run) for case in cases]
        task_voxels = sum(math.prod(header.grid.shape) for header in headers) // _TASKS
        members = [
            Member(header, header.name, self._request(case, header.grid, task_voxels, window, slow))
            for case, header in zip(cases, headers, strict=True)
        ]
        return group_into_units(members, may_stack=True, salt=str(generation))

    def _header(self, case: int, run: str) -> CaseHeader:
        """Make an output case's header, with its input's attrs and first field's export grid."""
        index = self.index
        other = self.other_grid(case)
        before = self.index.provenance(case)
        name = self.first_input
        # The run's id serves as the fingerprint, so that no other run's shard is reused.
        provenance = Provenance(
            files={},
            grids={FIELD: before.grids[name]} if name in before.grids and not other else {},
            fingerprints=(run,),
            size=0,
            regridded=before.regridded and not other,
            frames={FIELD: before.frames[name]} if name in before.frames else {},
            crop=None if other else index.crop(case),
        )
        bands = {FIELD: np.array([(np.nan, 1, 0)] * self.head.width, BAND)}
        grid = other or index.grid(case)
        return CaseHeader(index.names[case], grid, index.attrs(case), provenance, bands)

    def _request(
        self, case: int, grid: Grid, task_voxels: int, window: Shape, slow: bool
    ) -> LayoutRequest:
        """Ask for shards that follow the windows' order, and are at least two windows thick."""
        other = self.other_grid(case)
        shape = self.index.shapes[case]
        thinnest = math.prod(grid.shape) * min(1, 2 * window[0] / shape[0])
        is_masked = self.coverage.mask(case, other) is not None
        return LayoutRequest(
            shape=grid.shape,
            patch=self.index.schema.patch,
            fields=((self.head.dtype, self.head.width, is_masked),),
            order=self.order(case),
            block=(1,) * grid.ndim,
            codec=self.index.schema.chunk_codec,
            slow=slow,
            most_voxels=max(min(task_voxels, _TASK_VOXELS), math.ceil(thinnest)),
        )
