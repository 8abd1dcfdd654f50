"""Read windows into arrays: the checked interface in front of the kernel and the portable path."""

import math
import os
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from chunkify.geometry import Shape
from chunkify.sizes import MIB
from chunkify.store.format import frames
from chunkify.store.format.index import Index, in_3d
from chunkify.store.format.outputs import PARAMETERS, Input, Op, Output
from chunkify.store.format.schema import DTYPES, ITEMSIZES
from chunkify.store.kernel import decode, self_test
from chunkify.store.kernel.converters import converter
from chunkify.store.kernel.plan import BLANK, CONSTANT, STEP, UNOPENED, plan
from chunkify.store.kernel.status import CANNOT_OPEN, CAUSES, OK
from chunkify.store.read import portable
from chunkify.store.read.fetch import fetch
from chunkify.store.read.open_shards import ShardSet, shard_set

MAX_OPEN_FILES = 256
STREAM_BYTES = 16 * MIB  # So much would leave the processor's cache before it is used.
_CACHE_BYTES = 256 * MIB  # For each array.
_NO_BUFFER, _NO_OFFSETS = np.empty(0, np.uint8), np.empty(0, np.int64)
_BYTE = np.dtype(np.uint8)


class Reader:
    """Fills a fixed list of outputs. Threads may share one; a forked process needs its own.

    `reuse` is the size of windows that will overlap in order. Decoded chunks are then kept
    for as long as a sweep along the first axis needs them. With `hold_files`, a bounded
    number of shards stay open until `close`; any other is opened for the length of one read.
    """

    def __init__(
        self,
        index: Index,
        outputs: Sequence[Output],
        channels_last: bool = False,
        reuse: Shape | None = None,
        hold_files: bool = False,
    ) -> None:
        self.index, self.outputs = index, outputs
        self.chunks_decoded = self.bytes_decoded = 0
        self._calls = self_test.native_calls()
        self._strided = [channels_last and output.channels > 1 for output in outputs]
        self._files = np.zeros(1 + len(shard_set(index).tables.shards), np.int64)
        self._files[0] = _file_budget() if hold_files and self._calls else 0
        weakref.finalize(self, _close, self._files).atexit = False
        self._memory: list[np.ndarray] = []  # All that the steps point to.
        self._roles = [
            (number, source, mask)
            for number, output in enumerate(outputs)
            for source in output.inputs
            for mask in (False, True)
            if not mask
            or (output.op is not Op.COPY and index.columns["encodings"][:, source.field, 1].any())
        ]
        self._steps = np.zeros(len(self._roles), STEP)
        for step, role in zip(self._steps, self._roles, strict=True):
            self._describe(step, *role)
        if reuse and self._calls and index.storage.local:
            self._add_caches(reuse)

    @property
    def native(self) -> bool:
        return self._calls is not None

    def close(self) -> None:
        """Close the files that are held. No read may be under way."""
        _close(self._files)

    def read(self, cases: ArrayLike, starts: ArrayLike, arrays: Sequence[np.ndarray]) -> None:
        """Fill `(windows, channels, *size)` arrays, one for each output."""
        ndim, size = self.index.ndim, arrays[0].shape[2:]
        cases = np.array(cases, np.int64)
        corners = np.zeros((len(cases), 3), np.int64)
        corners[:, 3 - ndim :] = starts
        if len(cases) and not 0 <= cases.min() <= cases.max() < len(self.index):
            raise IndexError("no such case")
        for output in self.outputs:
            if output.op is Op.COPY:
                units = self.index.columns["places"][cases, 0]
                codes = self.index.columns["encodings"][units, output.inputs[0].field, 0]
                if (codes != DTYPES.index(output.dtype)).any():
                    raise ValueError("a copy needs the stored type")
        if len(size) != ndim or not all(0 < n < 2**31 for n in size):
            raise ValueError(f"cannot read windows of size {size}")
        views = [array[(slice(None), slice(None), *[None] * (3 - ndim))] for array in arrays]
        request = self._steps, cases, corners, np.array(in_3d(size))
        addresses = self._addresses(views, len(cases), in_3d(size))
        shards = shard_set(self.index)
        if self._calls and self.index.storage.local:
            if self._run(shards, request, addresses):
                return
            self._plan(shards, request)
            self._run(shards, request, addresses)
            return
        pieces, order = self._plan(shards, request)
        buffer, offsets = fetch(self.index, shards, pieces)
        if self._calls:
            self._run(shards, request, addresses, buffer, offsets)
        else:
            for output, view in zip(self.outputs, views, strict=True):
                shapes = shards.tables.units[shards.tables.places[cases, 0], :3]
                portable.pad(output, view, corners, shapes)
            self._decode_portably(shards, pieces[order], buffer, offsets[order], views)

    def _addresses(self, views: Sequence[np.ndarray], count: int, size: Shape) -> np.ndarray:
        rows = []
        for output, strided, view in zip(self.outputs, self._strided, views, strict=True):
            address, read_only = view.__array_interface__["data"]
            packed = strided or size[-1] == 1 or view.strides[-1] == view.itemsize
            expected = (count, output.channels, *size), output.dtype, False, True
            if (view.shape, view.dtype, read_only, packed) != expected:
                raise ValueError("an array does not fit its output")
            window, channel, *spatial = view.strides
            channel = 0 if output.op is Op.VALID else channel
            rows.append((address, window, channel, *spatial, view.nbytes >= STREAM_BYTES))
        return np.array(rows, np.int64)

    def _run(
        self,
        shards: ShardSet,
        request: tuple[np.ndarray, ...],
        addresses: np.ndarray,
        buffer: np.ndarray = _NO_BUFFER,
        offsets: np.ndarray = _NO_OFFSETS,
    ) -> bool:
        """One native call. False if it did nothing, because a shard must be opened first."""
        status, shard, case, chunks, nbytes = decode.read(
            self._calls, shards.tables, *request, addresses, self._files, buffer, offsets
        )
        self.chunks_decoded += chunks
        self.bytes_decoded += nbytes
        if status == CANNOT_OPEN:
            raise shards.unopened(self.index, shard, case)
        if status in CAUSES:
            raise shards.damaged(self.index, shard, case, CAUSES[status])
        return bool(status == OK)

    def _plan(self, shards: ShardSet, request: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        """The pieces and their order, with all their shards open."""
        pieces, order = plan(shards.tables, *request)
        unopened = pieces[pieces["length"] == UNOPENED]
        if len(unopened):
            wanted = dict(zip(unopened["shard"].tolist(), unopened["case"].tolist(), strict=True))
            shards.open(self.index, wanted)
            pieces, order = plan(shards.tables, *request)
        for piece in pieces[pieces["length"] == BLANK][:1]:
            raise shards.damaged(self.index, piece["shard"], piece["case"], "it lacks a chunk")
        return pieces, order

    def _decode_portably(
        self,
        shards: ShardSet,
        pieces: np.ndarray,
        buffer: np.ndarray,
        offsets: np.ndarray,
        views: Sequence[np.ndarray],
    ) -> None:
        current, chunk = None, _NO_BUFFER
        for piece, offset in zip(pieces, offsets, strict=True):
            if current != (key := (piece["shard"], piece["case"], piece["chunk"])):
                current, dtype = key, DTYPES[piece["code"]]
                count = math.prod(int(piece[f"edge_{axis}"]) for axis in "czyx")
                if piece["length"] == CONSTANT:
                    chunk = np.frombuffer(
                        piece["offset"].tobytes()[: dtype.itemsize] * count, dtype
                    )
                else:
                    data = buffer[offset : offset + piece["length"]].tobytes()
                    try:
                        chunk = frames.decode(data, dtype, count)
                    except ValueError as error:
                        raise shards.damaged(
                            self.index, piece["shard"], piece["case"], error
                        ) from None
                    self.chunks_decoded += 1
                    self.bytes_decoded += chunk.nbytes
            number, source, mask = self._roles[piece["step"]]
            portable.write_piece(piece, chunk, self.outputs[number], source, mask, views[number])

    def _describe(self, step: np.void, number: int, source: Input, mask: bool) -> None:
        """Fill in one row of the kernel's steps."""
        output, strided = self.outputs[number], self._strided[number]
        total = len(self.index.schema.fields[source.field].channels)
        dtypes = [_BYTE] if mask else self.index.dtypes(source.field)
        if (
            source.parameters.shape != (len(self.index), total, len(PARAMETERS))
            or not 0 <= source.channels.start < source.channels.stop <= total
        ):
            raise ValueError("an input does not fit its field")
        step["array"], step["output"] = 2 * source.field + mask, number
        step["first"], step["channels"] = source.channels.start, len(source.channels)
        step["all_channels"] = total
        if not self._calls:
            return
        nodata = bool((source.parameters[..., 0] == source.parameters[..., 0]).any())
        clip = bool(np.isfinite(source.parameters[..., 1:3]).any())
        converters = np.zeros(len(DTYPES), np.int64)
        for dtype in dtypes:
            if mask:
                variant = Op.MASK, dtype, output.dtype, False, False
            elif output.op is Op.COPY:
                variant = Op.COPY, output.dtype, output.dtype, False, False
            else:
                variant = output.op, dtype, output.dtype, nodata, clip
            converters[DTYPES.index(dtype)] = converter(*variant, strided)
        step["converters"] = self._keep(converters)
        step["parameters"] = self._keep(np.ascontiguousarray(source.parameters, np.float64))
        step["fill"] = np.frombuffer(
            np.array(output.fill, output.dtype).tobytes().ljust(8, b"\0"), "<i8"
        )[0]
        step["is_valid"], step["itemsize"] = output.op is Op.VALID, output.dtype.itemsize
        if not mask and source is output.inputs[0]:
            word = np.dtype(f"u{output.dtype.itemsize}")
            step["padder"] = converter(Op.FILL, word, word, False, False, strided)
        if not mask and output.classes is not None and len(output.classes):
            step["classes"] = self._keep(np.ascontiguousarray(output.classes, np.int64))
            step["class_count"] = len(output.classes)

    def _add_caches(self, size: Shape) -> None:
        units, axis = self.index.columns["units"], 3 - len(size)
        for array in np.unique(self._steps["array"]):
            encodings = self.index.columns["encodings"][:, array // 2]
            itemsizes = np.take(ITEMSIZES, encodings[:, 0])
            largest = int((np.prod(encodings[:, 2:], axis=1) * itemsizes).max())
            slot = decode.CACHE_HEADER + -(-largest // 64) * 64
            across = -(-units[:, :3] // units[:, 3:6]) * units[:, 3:6] // encodings[:, 3:]
            across[:, axis] = np.minimum(across[:, axis], 4 * size[0] // encodings[:, 3 + axis] + 2)
            channels = len(self.index.schema.fields[array // 2].channels) // encodings[:, 2]
            slots = min(int((np.prod(across, axis=1) * channels).max()), _CACHE_BYTES // slot)
            if slots:
                steps = self._steps["array"] == array
                self._steps["cache"][steps] = self._keep(np.zeros(slots * slot // 8, np.int64))
                self._steps["cache_slots"][steps], self._steps["cache_bytes"][steps] = slots, slot

    def _keep(self, array: np.ndarray) -> int:
        self._memory.append(array)
        return array.ctypes.data


def _file_budget() -> int:
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN_FILES if limit < 0 else min(MAX_OPEN_FILES, limit // 8)


def _close(files: np.ndarray) -> None:
    for at in np.flatnonzero(files[1:]) + 1:
        file, files[at] = int(files[at]) - 1, 0
        files[0] = max(files[0], 0) + 1
        os.close(file)
