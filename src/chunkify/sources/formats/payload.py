"""A plain array in a file, raw or compressed: the body of NRRD, NIfTI, MetaImage and .npy."""

import bz2
import contextlib
import functools
import gzip
import io
import itertools
import math
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from chunkify.files import access
from chunkify.files.temporary import needing_room
from chunkify.geometry.boxes import Box, Shape, box_shape
from chunkify.geometry.grids import Grid
from chunkify.runtime.sizes import MIB, format_size
from chunkify.sources.declared import MOST_CHANNELS, check_count, stored_dtype
from chunkify.sources.failures import blaming, unreadable
from chunkify.sources.source import Band, Origin, Read, Slab, Source, Workspace

_BUFFER = 4 * MIB
_INFLATED_AT_ONCE = 256 << 10  # A stream inflates into its own buffer, which should stay in cache.
_BEST_RATIO = {"raw": 1, "gzip": 1033, "zlib": 1033, "zip": 46e6, "bzip2": 46e6, "text": 4}
"""The most bytes of values that one byte of a file can give."""


@dataclass(frozen=True)
class Payload:
    """Where the values are. `shape` is in the file's order, slowest axis first."""

    file: str
    offset: int
    encoding: str
    dtype: np.dtype
    shape: Shape
    axes: Shape
    """The file's axes that are the channels and then each spatial axis."""
    skip: int = 0
    """Bytes to pass over after decompressing. With -1, the values are the last bytes."""
    member: str = ""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_room(path: str, payload: Payload) -> None:
    """Refuse a file that is too small to hold its values, even at the best compression."""
    held = access.size(payload.file) - payload.offset
    last_separator = 1 if payload.encoding == "text" else 0  # Text needs none after its end.
    most = (held + last_separator) * _BEST_RATIO[payload.encoding]
    if payload.nbytes + max(payload.skip, 0) > most:
        raise unreadable(
            path,
            f"its header promises {format_size(payload.nbytes)} of values, more than the "
            f"{format_size(max(held, 0))} of {payload.encoding} data can hold, so it is truncated",
        )


def payload_source(path: str, grid: Grid, payload: Payload) -> Source:
    dtype = stored_dtype(path, payload.dtype)
    check_room(path, payload)
    check_count(path, payload.shape[payload.axes[0]], MOST_CHANNELS, "channels")
    return Source(
        path,
        grid,
        dtype,
        (Band(),) * payload.shape[payload.axes[0]],
        functools.partial(_open, path, payload),
        origin=Origin(files=() if payload.file == path else (payload.file,)),
        order=_order(payload.axes[1:]),
        sequential=payload.encoding != "raw",
    )


def encoding_of(path: str) -> str:
    """Return the encoding of a file that is compressed as a whole, or not at all."""
    return {"gz": "gzip", "bz2": "bzip2"}.get(path.lower().rpartition(".")[2], "raw")


@contextlib.contextmanager
def inflating(path: str) -> Iterator[Any]:
    """Open a file that may be compressed as a whole, for reading its header."""
    with access.open_file(path) as file:
        opener = {"gzip": gzip.open, "bzip2": bz2.open}.get(encoding_of(path))
        yield opener(file) if opener else file  # type: ignore[operator]


def channel_layout(shape: Shape, channel_axis: int | None) -> tuple[Shape, Shape]:
    """Return a payload's `shape` and `axes` for a C-ordered array, with or without channels."""
    if channel_axis is None:
        shape, channel_axis = (1, *shape), 0
    return shape, (channel_axis, *(axis for axis in range(len(shape)) if axis != channel_axis))


def _order(axes: Shape) -> Shape:
    """Return the axes' positions, from the slowest in the file to the fastest."""
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _open(path: str, payload: Payload, workspace: Workspace) -> Read:
    values = _PayloadReader(path, payload, workspace)
    native = stored_dtype(path, payload.dtype)

    def read(box: Box) -> Slab:
        wanted = (slice(0, payload.shape[payload.axes[0]]), *box)
        in_file = tuple(wanted[at] for at in _order(payload.axes))
        out = np.empty(box_shape(in_file), payload.dtype)
        with blaming(path):
            if payload.axes[0] == 0 and payload.shape[0] > 1 and out.nbytes < payload.nbytes:
                values.spill()  # Channel after channel: every slab needs the whole stream.
            _fill(values.read_into, out, 0, payload.shape, in_file)
        return Slab(out.transpose(payload.axes).astype(native, copy=False))

    return read


def open_values(path: str, payload: Payload, workspace: Workspace) -> Callable[[Box], np.ndarray]:
    """Return a function from a box in the file's own axes to its values."""
    values = _PayloadReader(path, payload, workspace)

    def read(box: Box) -> np.ndarray:
        out = np.empty(box_shape(box), payload.dtype)
        _fill(values.read_into, out, 0, payload.shape, box)
        return out

    return read


def _fill(
    read_into: Callable[[int, np.ndarray], None], out: np.ndarray, base: int, shape: Shape, box: Box
) -> None:
    """Read a box in ascending order, through small unwanted gaps but not through large ones."""
    row = math.prod(shape[1:]) * out.itemsize
    base += box[0].start * row
    if out.shape[1:] == shape[1:]:
        read_into(base, out)
    elif row <= _BUFFER and row - out[0].nbytes <= 16384 * math.prod(out.shape[1:-1]):
        count = _BUFFER // row
        for at in range(0, len(out), count):
            rows = np.empty((len(out[at : at + count]), *shape[1:]), out.dtype)
            read_into(base + at * row, rows)
            out[at : at + count] = rows[:, *box[1:]]
    else:
        for at in range(len(out)):
            _fill(read_into, out[at], base + at * row, shape[1:], box[1:])


class _PayloadReader:
    """A payload's bytes. A stream that is asked to go backwards is spilled to scratch first."""

    def __init__(self, path: str, payload: Payload, workspace: Workspace) -> None:
        self._path, self._payload, self._workspace = path, payload, workspace
        self._seekable = payload.encoding == "raw"
        self._start = payload.skip
        self._file: Any
        if self._seekable:
            self._file = workspace.enter_context(access.open_file(payload.file))
            end = self._file.seek(0, os.SEEK_END)
            self._start = (
                end - payload.nbytes if payload.skip < 0 else payload.offset + payload.skip
            )
            return
        self._file = _open_stream(payload, workspace)
        self._position = 0
        workspace.final_checks.append(self._drain)
        if payload.skip < 0:
            self.spill()

    def read_into(self, offset: int, out: np.ndarray) -> None:
        if not self._seekable and self._start + offset < self._position:
            self.spill()
        if self._seekable:
            self._file.seek(self._start + offset)
        else:
            self._pass_over(self._start + offset - self._position)
            self._position += out.nbytes
        view = out.reshape(-1).view(np.uint8).data
        while len(view):
            if not (
                got := self._file.readinto(view if self._seekable else view[:_INFLATED_AT_ONCE])
            ):
                raise self._truncated()
            view = view[got:]

    def spill(self) -> None:
        """Unpack the whole stream into a scratch file, which can be read in any order."""
        if self._seekable:
            return
        stream = _open_stream(self._payload, self._workspace) if self._position else self._file
        with needing_room(self._workspace.scratch):
            copy = tempfile.TemporaryFile(dir=self._workspace.scratch)  # noqa: SIM115
            self._workspace.enter_context(copy)
            while block := stream.read(_BUFFER):
                self._workspace.check_running()
                copy.write(block)
            copy.flush()
        if self._start < 0:
            self._start = max(0, copy.tell() - self._payload.nbytes)
        if copy.tell() < self._start + self._payload.nbytes:
            raise self._truncated()
        self._file, self._seekable = copy, True

    def _pass_over(self, count: int) -> None:
        while count > 0:
            self._workspace.check_running()
            if not (got := len(self._file.read(min(count, _BUFFER)))):
                raise self._truncated()
            count -= got
            self._position += got

    def _drain(self) -> None:
        if not self._seekable:
            with blaming(self._path):
                self._pass_over(self._start + self._payload.nbytes - self._position)
                while self._file.read(_BUFFER):
                    self._workspace.check_running()

    def _truncated(self) -> Exception:
        return unreadable(self._path, "it is truncated: the values end before the header says")


def _open_stream(payload: Payload, workspace: Workspace) -> Any:
    file = workspace.enter_context(access.open_file(payload.file))
    file.seek(payload.offset)
    stream: Any
    if payload.encoding == "gzip":
        from isal import igzip

        stream = igzip.IGzipFile(fileobj=_without_last_newline(file, payload), mode="rb")
    elif payload.encoding == "bzip2":
        stream = bz2.BZ2File(file)
    elif payload.encoding == "zip":
        stream = zipfile.ZipFile(file).open(payload.member)  # noqa: SIM115
    else:
        stream = _Blocks(
            _inflate(file) if payload.encoding == "zlib" else _parse_text(file, payload)
        )
    workspace.callback(stream.close)
    return stream


def _without_last_newline(file: BinaryIO, payload: Payload) -> Any:
    """Drop the newline that some writers put after the size that ends a gzip stream."""
    end = file.seek(0, os.SEEK_END)
    file.seek(max(payload.offset, end - 6))
    tail = file.read()
    size = ((payload.skip + payload.nbytes) % 2**32).to_bytes(4, "little")
    file.seek(payload.offset)
    for newline in (b"\n", b"\r\n"):
        if tail.endswith(size + newline) and not tail.endswith(size):
            stop = end - len(newline)
            return _Blocks(iter(functools.partial(_read_before, file, stop), b""))
    return file


def _read_before(file: BinaryIO, stop: int) -> bytes:
    return file.read(min(_BUFFER, stop - file.tell()))


class _Blocks(io.RawIOBase):
    """A file whose bytes come from a generator."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._held = filter(None, blocks), memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._held))
        buffer[:count] = self._held[:count]
        self._held = self._held[count:]
        return count


def _inflate(file: BinaryIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    while not inflater.eof:
        data = inflater.unconsumed_tail or file.read(_BUFFER)
        block = inflater.decompress(data, _BUFFER)
        if not data and not block:
            raise EOFError("it is truncated: the compressed data ends early")
        yield block


def _parse_text(file: BinaryIO, payload: Payload) -> Iterator[bytes]:
    """Parse numbers written as text. A value that its type cannot hold is an error."""
    number = float if payload.dtype.kind == "f" else _whole_number
    rest = b""
    for block in itertools.chain(iter(lambda: file.read(MIB), b""), [b" "]):
        text = (rest + block).replace(b",", b" ")
        words = text.split()
        rest = b"" if text[-1:].isspace() else words.pop()
        if len(rest) > MIB:
            raise ValueError("its values are not numbers in text")
        yield np.array([number(word) for word in words], payload.dtype).tobytes()


def _whole_number(word: bytes) -> int:
    """Parse an integer, which some tools write as 0.0."""
    return int(re.sub(rb"\.0*$", b"", word))
