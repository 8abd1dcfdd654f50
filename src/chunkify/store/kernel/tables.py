"""The records that Python and the kernel share. Shapes have three spatial axes, after the channels.

An integer that is called an address points into an array which the Python side keeps alive.
"""

from typing import NamedTuple

import numpy as np

from chunkify.native.memory import publish
from chunkify.native.system import ROOM_WORDS

UNOPENED, BLANK, CONSTANT = -2, -1, 0
"""Lengths of pieces that need no bytes from a file. A constant one has its bits for an offset."""

ARRAYS_A_FIELD = 2  # Its values, and its mask.

PIECE = np.dtype(
    [
        ("shard", "i8"),  # A row of `Tables.shards`.
        ("offset", "i8"),
        ("chunk", "i8"),  # The chunk's number within its case.
        ("length", "i4"),
        ("step", "i4"),
        ("window", "i4"),
        ("case", "i4"),  # A row of the index: a case, or one of its dates.
        ("type_code", "i4"),
        ("source", "i4"),  # How many values into the chunk the piece begins.
        ("at", "i4", 4),  # Its corner in the window.
        ("counts", "i4", 4),  # Its shape.
        ("edges", "i4", 4),  # The chunk's shape.
    ],
    align=True,
)
"""The part of one chunk that one window needs."""

STEP = np.dtype(
    [
        ("field", "i8"),
        ("is_mask", "i8"),
        ("is_picture", "i8"),  # Whether its values come decoded, as a `PICTURE`.
        ("output", "i8"),
        ("column", "i8"),  # Its column of `Request.dates`, or -1.
        ("has_dates", "i8"),  # Whether it reads that date. Otherwise it reads the case.
        ("time", "i8"),  # Its place on the output's axis of dates.
        ("first_channel", "i8"),
        ("channels", "i8"),
        ("all_channels", "i8"),
        ("converters", "i8"),  # The address of each stored type's converter's address.
        ("padder", "i8"),  # The converter that writes the fill, in an output's first step.
        ("fill", "i8"),
        ("paddings", "i8"),  # The address of each case's padding, or 0 if that is the fill.
        ("parameters", "i8"),  # The address of `PARAMETERS` for each case and channel.
        ("classes", "i8"),  # The address of the pairs that renumber a label, or 0.
        ("class_count", "i8"),
        ("byte_table", "i8"),  # The address of each uint8's and then int8's new byte, or 0.
        ("byte_copier", "i8"),  # The converter that writes those.
        ("itemsize", "i8"),  # Of the output.
        ("is_valid", "i8"),  # Whether the output is `valid`.
        ("cache", "i8"),  # The address of the slots that keep decoded chunks, or 0.
        ("cache_slots", "i8"),
        ("cache_bytes", "i8"),
    ]
)
"""What one stored array, a field's values or its mask, contributes to one output."""

TARGET = np.dtype(
    [
        ("address", "i8"),
        ("window_stride", "i8"),
        ("time_stride", "i8"),
        ("steps", "i8", 4),  # Bytes from one channel, slice, row and value to the next.
        ("stream", "i8"),  # Whether it is too large to stay in the processor's cache.
    ]
)
"""The memory of one output."""

SHARD = np.dtype([("table", "i8"), ("path", "i8"), ("seal_offset", "i8"), ("seal", "i8")])
"""A shard's file: the addresses of its table of chunks and of its path, and eight bytes that it
must still hold. All are 0 until the shard is opened. The path stays 0 if the file is remote.

Other threads read a row while it is written. So `table` is published last, and a reader gets it,
the row's first word, by `acquire` before it looks at the rest."""

PICTURE = np.dtype([("address", "i8"), ("steps", "i8", 3), ("shape", "i8", 2)])
"""A decoded JPEG: its first value, and the bytes from one channel, row and column to the next."""

LIMIT = np.dtype([("normal", "f8", 3), ("low", "f8"), ("high", "f8")])
"""The voxels `v` of a case for which `low <= normal . v <= high`."""

ARGUMENTS = np.dtype(
    [
        ("planes", "i8", 8),  # Where each byte of the first value is, least significant first.
        ("source_steps", "i8", 3),  # Values from one channel, slice and row to the next.
        ("target", "i8"),
        ("target_steps", "i8", 4),
        ("counts", "i8", 4),  # Each at least 1.
        ("parameters", "i8"),  # The address of the first channel's.
        ("fill", "i8"),
        ("stream", "i8"),
    ]
)
"""One call of a converter."""

PROGRESS = np.dtype(
    [
        ("status", "i8"),
        ("shard", "i8"),
        ("case", "i8"),
        ("chunks_decoded", "i8"),
        ("bytes_decoded", "i8"),
        ("file", "i8"),  # The shard's descriptor, or -1.
        ("owns_file", "i8"),  # Whether this read must close it.
        ("probing", "i8"),  # Whether every read so far was in the page cache.
        ("run", "i8"),  # The address of the bytes that were read last,
        ("run_start", "i8"),  # and the part of the file that they are.
        ("run_end", "i8"),
        ("call_room", "i8", ROOM_WORDS),  # For a system call's records.
        ("decoded", "i8"),  # The address of room for one chunk.
        ("translated", "i8"),  # And for one more, after `label_map`.
        ("planes", "i8", 8),  # Where each byte plane of the current chunk is.
        ("zstd_context", "i8"),
    ]
)
"""Where a read is, and at its end how it went."""


def publish_shard(shards: np.ndarray, shard: int, **words: int) -> None:
    """Store a row's words in the order given, each after all that this thread has written."""
    row = shards.ctypes.data + shard * SHARD.itemsize
    for name, word in words.items():
        publish(row + SHARD.fields[name][1], int(word))  # type: ignore[index]


class Tables(NamedTuple):
    """A store's index, and its open shards."""

    places: np.ndarray
    extents: np.ndarray
    """Each case's shape."""
    units: np.ndarray
    encodings: np.ndarray
    first_shards: np.ndarray
    """The number of each unit's first shard, among those of all units."""
    shards: np.ndarray
    """A `SHARD` for each shard, field, and values or mask, flattened in that order."""


class Request(NamedTuple):
    """The windows to read, and the steps that make each output."""

    steps: np.ndarray
    cases: np.ndarray
    dates: np.ndarray
    """For each window, the rows of its dates. One that its case lacks is -1."""
    starts: np.ndarray
    size: np.ndarray
    limits: np.ndarray
    """A chunk that is wholly beyond one of these is not read, and its part is left as it was."""


class Plan(NamedTuple):
    pieces: np.ndarray
    order: np.ndarray
    """The order that visits each chunk once, and files forwards."""


class Supply(NamedTuple):
    """Where stored chunks come from: the addresses in `frames`, one a piece, or else files."""

    files: np.ndarray
    """How many more files may stay open, and then each shard's descriptor plus one."""
    frames: np.ndarray
    pictures: np.ndarray
    """A `PICTURE` for each window and field, in a store of JPEGs."""
