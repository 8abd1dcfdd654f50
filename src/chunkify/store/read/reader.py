"""Read windows into arrays: the checked interface in front of the kernel and the portable path."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chunkify.files.jpeg import Part
from chunkify.geometry.boxes import Shape
from chunkify.runtime.sizes import MIB
from chunkify.store.format import frames
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import Op, Output, Rows
from chunkify.store.format.records import in_3d
from chunkify.store.format.schema import DTYPES
from chunkify.store.kernel import decode
from chunkify.store.kernel.tables import CONSTANT, LIMIT, TARGET, Request
from chunkify.store.read import portable
from chunkify.store.read.fetch import Fetched, fetch
from chunkify.store.read.jpegs import Group, Pictures
from chunkify.store.read.open_shards import OpenShards, ShardFailure, open_shards
from chunkify.store.read.steps import Steps
from chunkify.store.read.supplier import Supplier

STREAM_BYTES = 16 * MIB  # An output of this size would leave the cache before it is used.
_NO_LIMITS = np.empty(0, LIMIT)


class Reader(Supplier):
    """Fills a fixed list of outputs.

    `reuse` is the size of windows that will overlap in order. Decoded chunks are then kept
    for as long as a sweep along the first axis needs them.
    """

    def __init__(
        self,
        index: Index,
        outputs: Sequence[Output],
        channels_last: bool = False,
        reuse: Shape | None = None,
        hold_files: bool = False,
    ) -> None:
        super().__init__(index, hold_files)
        self.outputs = outputs
        self._strided = [
            channels_last and (out.channels > 1 or out.folds_slices) for out in outputs
        ]
        rows = [Rows.STRIDED if strided else Rows.PACKED for strided in self._strided]
        self._steps = Steps(index, outputs, rows, self.native)
        self._date_columns = int(self._steps.table["column"].max(initial=-1)) + 1
        self._pictures = Pictures(index, self._steps.table["field"].tolist())
        if reuse and self.native and index.is_near:
            self._steps.add_caches(reuse)

    def read(
        self,
        cases: ArrayLike,
        starts: ArrayLike,
        arrays: Sequence[np.ndarray],
        dates: np.ndarray | None = None,
        parts: Sequence[Part] | None = None,
    ) -> None:
        """Fill one array for each output: `(windows, channels, *size)`, or with an axis of dates.

        `dates` has, for each window, the index's rows of its dates. Without it, `cases` may itself
        hold rows of dates. `parts` says, for each window, how much of its JPEG is decoded and at
        which scale. The window's start then counts the pixels of that scale.
        """
        ndim = self.index.ndim
        request = self._request(cases, dates, starts, arrays[0].shape[-ndim:])
        views = [
            array[:, :, slice(None) if output.dates else None, *[None] * (3 - ndim)]
            for output, array in zip(self.outputs, arrays, strict=True)
        ]
        for group in self._pictures.groups(request.cases, parts):
            rows = group.rows
            part = request._replace(
                cases=request.cases[rows], dates=request.dates[rows], starts=request.starts[rows]
            )
            self._read_group(part, [view[rows] for view in views], group)

    def _read_group(self, request: Request, views: Sequence[np.ndarray], group: Group) -> None:
        targets = self._targets(views, request)
        if self.native:
            self.supply(
                lambda access, progress: decode.read(access, request, targets, progress),
                lambda: [request],
                group,
            )
            return
        shards = open_shards(self.index)
        shards.run(self.index, lambda: self._decode_portably(shards, request, views, group))

    def _request(
        self, cases: ArrayLike, dates: np.ndarray | None, starts: ArrayLike, size: Shape
    ) -> Request:
        index = self.index
        cases = np.array(cases, np.int64)
        corners = np.zeros((len(cases), 3), np.int64)
        corners[:, -index.ndim :] = starts
        if len(cases) and not 0 <= cases.min() <= cases.max() < len(index):
            raise IndexError("no such case")
        dates = self._checked_dates(cases, dates)
        for output in self.outputs:
            if output.op is Op.COPY:
                encodings = index.encodings[index.places["unit"][cases], output.inputs[0].field]
                if (encodings["type_code"] != DTYPES.index(output.dtype)).any():
                    raise ValueError("a copy needs the stored type")
        if len(size) != index.ndim or not all(0 < n < 2**31 for n in size):
            raise ValueError(f"cannot read windows of size {size}")
        return Request(self._steps.table, cases, dates, corners, np.array(in_3d(size)), _NO_LIMITS)

    def _checked_dates(self, cases: np.ndarray, dates: np.ndarray | None) -> np.ndarray:
        rows = np.ascontiguousarray(cases[:, None] if dates is None else dates, np.int64)
        if self._date_columns:
            first, stop = self.index.first_dates[[0, -1]]
            are_dates = ((rows == -1) | ((first <= rows) & (rows < stop))).all()
            if not are_dates or len(rows) != len(cases) or rows.shape[1] < self._date_columns:
                raise IndexError("no such date")
        return rows

    def _targets(self, views: Sequence[np.ndarray], request: Request) -> np.ndarray:
        rows = []
        size = request.size.tolist()
        for output, strided, view in zip(self.outputs, self._strided, views, strict=True):
            address, read_only = view.__array_interface__["data"]
            packed = strided or size[-1] == 1 or view.strides[-1] == view.itemsize
            shape = (len(request.cases), output.channels, max(output.dates, 1), *size)
            if view.shape != shape or view.dtype != output.dtype or read_only or not packed:
                raise ValueError("an array does not fit its output")
            window, channel, time, *spatial = view.strides
            channel = 0 if output.op is Op.VALID else channel  # All channels share one `valid`.
            rows.append((address, window, time, (channel, *spatial), view.nbytes >= STREAM_BYTES))
        return np.array(rows, TARGET)

    def _decode_portably(
        self, shards: OpenShards, request: Request, views: Sequence[np.ndarray], group: Group
    ) -> None:
        [(pieces, order)] = self.plans(shards, [request])
        fetched = fetch(shards, pieces)
        shapes = self.index.extents[request.cases]
        steps = list(zip(self._steps.table, self._steps.contributions, strict=True))
        targets = [views[part.output][:, :, step["time"]] for step, part in steps]
        for (step, (number, source, _, pads)), target in zip(steps, targets, strict=True):
            output = self.outputs[number]
            if pads:
                portable.pad(output, target, request, shapes, step["column"])
            for window, by_field in enumerate(group.pictures if step["is_picture"] else ()):
                pixels = by_field[source.field]
                portable.write_picture(pixels, request, window, output, source, target)
        current, chunk = None, np.empty(0)
        for at, piece in zip(order, pieces[order], strict=True):
            key = piece["shard"], piece["case"], piece["chunk"]
            if key != current:
                current, chunk = key, self._portable_chunk(piece, fetched, at)
            number, source, is_mask, _ = self._steps.contributions[piece["step"]]
            output, target = self.outputs[number], targets[piece["step"]]
            portable.write_piece(piece, chunk, output, source, is_mask, target)

    def _portable_chunk(self, piece: np.void, fetched: Fetched, at: int) -> np.ndarray:
        dtype = DTYPES[piece["type_code"]]
        count = math.prod(piece["edges"].tolist())
        if piece["length"] == CONSTANT:
            return np.frombuffer(piece["offset"].tobytes()[: dtype.itemsize] * count, dtype)
        try:
            chunk = frames.decode(fetched.frame(at, piece["length"]), dtype, count)
        except ValueError as error:
            raise ShardFailure(piece["shard"], piece["case"], error) from None
        self.chunks_decoded += 1
        self.bytes_decoded += chunk.nbytes
        return chunk
