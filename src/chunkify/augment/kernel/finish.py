"""All that follows a sample's read: the warp, the intensity steps, and writing the output."""

from typing import Any

import numpy as np

from chunkify.augment.kernel import intensity, mask
from chunkify.augment.kernel.intensity import Scale
from chunkify.augment.kernel.tables import INTO_BOX, Program, Scratch
from chunkify.augment.kernel.warp import warp
from chunkify.native.jit import inlined_jit, jit, lean_jit
from chunkify.native.memory import (
    address_of,
    copy,
    peek8,
    peek32,
    peek64,
    peek_bits,
    peek_float,
    poke32,
    poke64,
    poke_bits,
)
from chunkify.native.processor import LANES
from chunkify.native.vectors import (
    load_some,
    maximum,
    minimum,
    store_bfloat16,
    store_float16,
    where,
)

_PAIR_BYTES = 16
_RUN = 512  # This many voxels of every channel stay in the cache, and fit in `Scratch.places`.
_MOST_HALF = float(np.finfo(np.float16).max)


@jit
def work_addresses(program: Program, outputs: np.ndarray, row: int, scratch: Scratch) -> np.ndarray:
    """The address of each field's `(channels, *size)` work array. `outputs` has the batch's."""
    works = np.empty(len(outputs), np.int64)
    for number in range(len(works)):
        work = program.fields[number].work
        in_scratch = work >= 0
        works[number] = (
            address_of(scratch.work) + work
            if in_scratch
            else _output(program, outputs, number, row)
        )
    return works


@inlined_jit
def _output(program: Program, outputs: np.ndarray, number: int, row: int) -> int:
    field, size = program.fields[number], program.size
    return (
        outputs[number] + row * field.channels * size[0] * size[1] * size[2] * field.output_itemsize
    )


@jit
def finish(
    program: Program, samples: np.ndarray, outputs: np.ndarray, row: int, scratch: Scratch
) -> None:
    """Warp a sample that has been read, apply its intensity steps, and write it to the outputs."""
    sample, size = samples[row], program.size
    works, voxels = work_addresses(program, outputs, row, scratch), size[0] * size[1] * size[2]
    if sample.way == INTO_BOX:
        warp(program, sample, works, scratch)
    for number in range(len(works) if sample.mirrored else 0):
        _swap(works[number], program.fields[number], voxels)
    masking = program.masking
    for number in range(len(works)):
        field, work = program.fields[number], works[number]
        for channel in range(field.channels if field.interpolated else 0):
            values = work + channel * voxels * field.itemsize
            _finish_channel(program, sample, number, channel, values, scratch)
            if program.blanked[field.first_channel + channel]:
                itemsize = program.fields[masking.label].itemsize
                mask.blank(values, works[masking.label], itemsize, masking.outside, voxels)
        if field.work >= 0:
            _write_output(work, field, voxels, _output(program, outputs, number, row), scratch)
    if masking.outside != masking.becomes:  # A label of one channel has no other work array.
        itemsize = program.fields[masking.label].itemsize
        mask.renumber(works[masking.label], itemsize, masking.outside, masking.becomes, voxels)


@lean_jit
def is_read_again(program: Program, sample: Any, number: int) -> bool:
    """Whether `finish` goes over a field's values, which should then stay in the cache."""
    field = program.fields[number]
    for channel in range(field.first_channel, field.first_channel + field.channels):
        for step in range(len(program.intensity_steps)):
            drawn = intensity.draw(program.intensity_steps[step], sample.seed, channel, 0)
            if program.step_applies[step, number] and drawn.applies:
                return True
    is_masked = program.masking.label >= 0
    return sample.way == INTO_BOX or field.work >= 0 or sample.has_gaps != 0 or is_masked


@jit
def _finish_channel(
    program: Program, sample: Any, number: int, channel: int, values: int, scratch: Scratch
) -> None:
    """Apply the intensity steps to one channel of a field, and fill its gaps."""
    field, size, spare = program.fields[number], program.size, address_of(scratch.spare)
    voxels, channel_among_all = size[0] * size[1] * size[2], field.first_channel + channel
    scale, has_gaps = Scale(0.0, 1.0, 0.0), sample.has_gaps != 0
    fill = np.int64(field.fill).view(np.float64)
    for at in range(0 if program.class_layers[channel_among_all] else len(program.intensity_steps)):
        step = program.intensity_steps[at]
        date = channel % field.dates
        drawn = intensity.draw(step, sample.seed, channel_among_all - date, date)
        if drawn.applies and program.step_applies[at, number]:
            if has_gaps and program.fills_first:
                intensity.settle(values, voxels, scale, fill)
                has_gaps = False
            scale = intensity.apply(step, drawn, values, scale, size, has_gaps, spare)
    fills = has_gaps and field.output_itemsize <= field.itemsize
    if fills or scale.origin or scale.gain != 1 or scale.base:
        intensity.settle(values, voxels, scale, fill if fills else np.nan)


@lean_jit
def _swap(work: int, field: Any, voxels: int) -> None:
    """Exchange pairs of classes: the values of one channel, or else whole channels."""
    itemsize = field.itemsize
    for pair in range(field.swap_count):
        a = peek64(field.swaps + _PAIR_BYTES * pair)
        b = peek64(field.swaps + _PAIR_BYTES * pair + 8)
        if field.channels > 1:
            for at in range(voxels):
                first, second = (
                    work + (a * voxels + at) * itemsize,
                    work + (b * voxels + at) * itemsize,
                )
                kept = peek_bits(first, itemsize)
                poke_bits(first, peek_bits(second, itemsize), itemsize)
                poke_bits(second, kept, itemsize)
        elif itemsize == 1:  # A separate loop, so that it is vectorised.
            for at in range(voxels):
                poke_bits(work + at, _swapped(peek8(work + at), a, b), 1)
        else:
            for at in range(voxels):
                poke64(work + 8 * at, _swapped(peek64(work + 8 * at), a, b))


@inlined_jit
def _swapped(value: int, a: int, b: int) -> int:
    return b if value == a else a if value == b else value


@lean_jit
def _write_output(work: int, field: Any, voxels: int, output: int, scratch: Scratch) -> None:
    """Copy a work array to the output, with its channels last or in another float type."""
    size, room = field.output_itemsize, address_of(scratch.places)
    channels = field.interleaved if field.interleaved else field.channels
    voxels = voxels * field.channels // channels  # Slices may count as channels.
    to_channel, to_voxel = (1, channels) if field.interleaved else (voxels, 1)
    for start in range(0, voxels, _RUN):
        count = min(_RUN, voxels - start)
        for channel in range(channels):
            source = work + (channel * voxels + start) * field.itemsize
            target = output + (channel * to_channel + start * to_voxel) * size
            if size != field.itemsize:
                _convert(source, count, field, room)
                source = room
            if to_voxel == 1:
                copy(target, source, count * size)
            elif size == 4:  # A separate loop, without a choice for each value.
                for at in range(count):
                    poke32(target + 4 * at * to_voxel, peek32(source + 4 * at))
            else:
                for at in range(count):
                    poke_bits(
                        target + at * to_voxel * size, peek_bits(source + at * size, size), size
                    )


@inlined_jit
def _convert(source: int, count: int, field: Any, target: int) -> None:
    """Convert from float32. Gaps are filled here for float64, whose fill float32 may not hold."""
    if field.output_itemsize == 8:
        for at in range(count):
            value = np.float64(peek_float(source + 4 * at))
            poke64(
                target + 8 * at, np.float64(value).view(np.int64) if value == value else field.fill
            )
        return
    for at in range(0, count, LANES):
        value = load_some(source + 4 * at, count - at)
        if field.is_brain_float:
            store_bfloat16(target + 2 * at, value)
        else:
            limited = minimum(_MOST_HALF, maximum(-_MOST_HALF, value))
            store_float16(target + 2 * at, where(value * 0 == 0, limited, value))
