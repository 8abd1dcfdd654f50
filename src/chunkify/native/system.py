"""Open and read a file from compiled code, on POSIX systems and on Windows."""

import os
import sys

from chunkify.native.calls import Calls
from chunkify.native.jit import inlined_jit
from chunkify.native.memory import call_int, call_long, fill, peek32, poke64

ROOM_WORDS = 5
"""The words of scratch memory that `read_at` needs: Windows' OVERLAPPED record, and a count."""

if sys.platform == "win32":
    _GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 7, 3
    _OFFSET_AT, _COUNT_AT = 16, 32

    def file_name(path: str) -> bytes:
        return f"{path}\0".encode("utf-16-le", "surrogatepass")

    @inlined_jit
    def open_file(calls: Calls, name: int) -> int:
        return call_long(calls.open, name, _GENERIC_READ, _SHARE_ALL, 0, _OPEN_EXISTING, 0, 0)

    @inlined_jit
    def read_at(calls: Calls, file: int, target: int, length: int, offset: int, room: int) -> int:
        fill(room, 0, 8 * ROOM_WORDS)
        poke64(room + _OFFSET_AT, offset)
        succeeded = call_int(calls.pread, file, target, length, room + _COUNT_AT, room)
        return peek32(room + _COUNT_AT) if succeeded else -1

else:
    _OPEN_FLAGS = os.O_RDONLY | os.O_CLOEXEC

    def file_name(path: str) -> bytes:
        return os.fsencode(path) + b"\0"

    @inlined_jit
    def open_file(calls: Calls, name: int) -> int:
        return call_int(calls.open, name, _OPEN_FLAGS)

    @inlined_jit
    def read_at(calls: Calls, file: int, target: int, length: int, offset: int, room: int) -> int:
        return call_long(calls.pread, file, target, length, offset)
