"""Describe a list of outputs to the kernel, as its table of steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chunkify.geometry.boxes import Shape, ceil_div, round_up
from chunkify.runtime.sizes import MIB
from chunkify.store.format.index import Index
from chunkify.store.format.outputs import PARAMETERS, Input, Op, Output, Rows, bits_of
from chunkify.store.format.schema import DTYPES, ITEMSIZES
from chunkify.store.format.series import parameters_by_row
from chunkify.store.kernel.converters import converter
from chunkify.store.kernel.decode import CACHE_HEADER
from chunkify.store.kernel.tables import STEP

_CACHE_BYTES = 256 * MIB  # For each array.


class _Contribution(NamedTuple):
    """One step, as the portable path needs it."""

    output: int
    source: Input
    """Its parameters are for each row of the index, which includes the dates."""
    is_mask: bool
    pads: bool
    """Whether it writes its output's padding."""


class Steps:
    """The kernel's table of steps for some outputs, and the memory that it points to.

    `rows` has an item for each output. Without `native`, only what planning needs is filled in.
    """

    def __init__(
        self, index: Index, outputs: Sequence[Output], rows: Sequence[Rows], native: bool
    ) -> None:
        self._index = index
        self._memory: list[np.ndarray] = []
        contributions = [
            contribution
            for number, output in enumerate(outputs)
            for contribution in self._contributions(number, output)
        ]
        table = np.zeros(len(contributions), STEP)
        for step, contribution in zip(table, contributions, strict=True):
            output = outputs[contribution.output]
            self._describe_source(step, contribution, output)
            if native:
                self._describe_conversion(step, contribution, output, rows[contribution.output])
        counts = [max(outputs[contribution.output].dates, 1) for contribution in contributions]
        self.table = np.repeat(table, counts)  # A step for each date.
        self.table["time"] = np.concatenate([np.arange(0), *map(np.arange, counts)])
        self.table["column"] += self.table["time"]
        self.contributions = [
            contributions[at] for at in np.repeat(np.arange(len(contributions)), counts)
        ]

    def add_caches(self, size: Shape) -> None:
        """Cache decoded chunks, enough for a sweep of windows of this size along the first axis."""
        index = self._index
        axis = 3 - len(size)
        chunked = self.table[self.table["is_picture"] == 0]
        for field, is_mask in set(chunked[["field", "is_mask"]].tolist()):
            holders = index.units_with(index.schema.fields[field])
            encodings, units = index.encodings[holders, field], index.units[holders]
            channels = encodings["chunk"][:, 0]
            edges = encodings["chunk"][:, 1:]
            chunk_bytes = encodings["chunk"].prod(axis=1) * np.take(
                ITEMSIZES, encodings["type_code"]
            )
            slot_bytes = CACHE_HEADER + round_up(int(chunk_bytes.max()), 64)
            across = round_up(units["extent"], units["shard"]) // edges
            across[:, axis] = np.minimum(across[:, axis], 4 * size[0] // edges[:, axis] + 2)
            chunks = across.prod(axis=1) * ceil_div(
                len(index.schema.fields[field].channels), channels
            )
            rows = (self.table["field"] == field) & (self.table["is_mask"] == is_mask)
            dates = int(self.table["time"][rows].max()) + 1
            if slots := min(int(chunks.max()) * dates, _CACHE_BYTES // slot_bytes):
                self.table["cache"][rows] = self._keep(np.zeros(slots * slot_bytes // 8, np.int64))
                self.table["cache_slots"][rows] = slots
                self.table["cache_bytes"][rows] = slot_bytes

    def _contributions(self, number: int, output: Output) -> Iterator[_Contribution]:
        index = self._index
        for given in output.inputs:
            spec = index.schema.fields[given.field]
            shape = (len(index), len(spec.channels))
            channels = given.channels
            is_sound = (given.parameters.shape, given.parameters.dtype) == (shape, PARAMETERS)
            if not (is_sound and 0 <= channels.start < channels.stop <= len(spec.channels)):
                raise ValueError("an input does not fit its field")
            source = replace(given, parameters=parameters_by_row(index, spec, given.parameters))
            yield _Contribution(number, source, is_mask=False, pads=given is output.inputs[0])
            if output.op is not Op.COPY and index.encodings["masked"][:, source.field].any():
                yield _Contribution(number, source, is_mask=True, pads=False)

    def _describe_source(self, step: np.void, contribution: _Contribution, output: Output) -> None:
        source = contribution.source
        spec = self._index.schema.fields[source.field]
        step["has_dates"] = spec.has_dates
        step["column"] = output.column if spec.has_dates or output.dates else -1
        step["field"] = source.field
        step["is_mask"] = contribution.is_mask
        step["output"] = contribution.output
        step["first_channel"] = source.channels.start
        step["channels"] = len(source.channels)
        step["all_channels"] = len(spec.channels)
        step["is_picture"] = (
            self._index.schema.holds_jpegs(source.field) and not contribution.is_mask
        )

    def _describe_conversion(
        self, step: np.void, contribution: _Contribution, output: Output, rows: Rows
    ) -> None:
        step["converters"] = self._keep(self._converters(contribution, output, rows))
        step["parameters"] = self._keep(np.ascontiguousarray(contribution.source.parameters))
        step["fill"] = bits_of(output.fill, output.dtype)
        step["is_valid"] = output.op is Op.VALID
        step["itemsize"] = output.dtype.itemsize
        if contribution.is_mask:
            return
        if contribution.pads:
            word = np.dtype(f"u{output.dtype.itemsize}")
            step["padder"] = converter(Op.FILL, word, word, False, False, rows)
        if output.paddings is not None:
            step["paddings"] = self._keep(output.paddings[np.arange(len(self._index))].astype("i8"))
        if output.classes is not None and len(output.classes):
            step["classes"] = self._keep(np.ascontiguousarray(output.classes, np.int64))
            step["class_count"] = len(output.classes)
            if output.dtype.itemsize == 1:
                self._describe_byte_table(step, contribution, output, rows)

    def _describe_byte_table(
        self, step: np.void, contribution: _Contribution, output: Output, rows: Rows
    ) -> None:
        """Give a step a table for `label_map`, if one table serves all cases."""
        assert output.classes is not None
        numbers = dict(output.classes.tolist())
        nodata = np.unique(contribution.source.parameters["nodata"]).tolist()
        if any(numbers.get(value, output.fill) != output.fill for value in nodata):
            return  # One case's nodata is another's class.
        values = [*range(256), *range(128), *range(-128, 0)]  # Unsigned, and then signed.
        table = np.array([numbers.get(value, output.fill) for value in values], np.uint8)
        step["byte_table"] = self._keep(table)
        step["byte_copier"] = converter(Op.COPY, table.dtype, table.dtype, False, False, rows)

    def _converters(self, contribution: _Contribution, output: Output, rows: Rows) -> np.ndarray:
        """The converter's address for each stored type that occurs."""
        parameters = contribution.source.parameters
        nodata = not np.isnan(parameters["nodata"]).all()
        clip = bool(np.isfinite([parameters["low"], parameters["high"]]).any())
        addresses = np.zeros(len(DTYPES), np.int64)
        if contribution.is_mask:
            byte = np.dtype(np.uint8)
            masker = converter(Op.MASK, byte, output.dtype, False, False, rows)
            addresses[DTYPES.index(byte)] = masker
            return addresses
        for dtype in self._index.dtypes(contribution.source.field):
            if output.op is Op.COPY:
                variant = Op.COPY, output.dtype, output.dtype, False, False
            else:
                variant = output.op, dtype, output.dtype, nodata, clip
            addresses[DTYPES.index(dtype)] = converter(*variant, rows)
        return addresses

    def _keep(self, array: np.ndarray) -> int:
        """Keep an array alive for the kernel, and return its address."""
        self._memory.append(array)
        return array.ctypes.data
