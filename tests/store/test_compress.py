import numpy as np
import pytest
from numcodecs import lz4

from chunkify.store.kernel.compress import TABLE_SLOTS, compress
from chunkify.store.kernel.decompress import decompress

GUARD = 0xA5


def compressed(data, room, table=None, base=1):
    table = np.zeros(TABLE_SLOTS, np.int32) if table is None else table
    out = np.full(room + 600, GUARD, np.uint8)
    length = compress(data.ctypes.data, data.size, out.ctypes.data, room, table, base)
    assert length <= room
    assert (out[room:] == GUARD).all()
    return out[:length].tobytes()


def decompressed(block, size):
    """The LZ4 library also refuses a block that breaks the rules for its last bytes."""
    return lz4.decompress(size.to_bytes(4, "little") + block)


def stretches(rng, size):
    """Noise, runs and repeats, with lengths around the steps of LZ4's counts."""
    data = b"\0"
    while len(data) < size:
        length = int(rng.choice([1, 7, 15, 19, 270, 274, 525, 529, 70_000 * (size > 9999)]))
        length = max(1, length + int(rng.integers(-2, 3)))
        earlier = data[-int(rng.integers(1, len(data) + 1)) :]
        few = rng.integers(0, 3, length, np.uint8).tobytes()
        data += (rng.bytes(length), few, (earlier * (length // len(earlier) + 1))[:length])[
            rng.integers(3)
        ]
    return np.frombuffer(data[-size:], np.uint8).copy()


@pytest.mark.parametrize("seed", range(4))
def test_the_lz4_library_reads_every_block(seed):
    rng = np.random.default_rng(seed)
    table = np.zeros(TABLE_SLOTS, np.int32)
    for size in (*range(1, 300), *rng.integers(300, 9000, 60), *rng.integers(60_000, 300_000, 6)):
        for data in (stretches(rng, size), np.zeros(size, np.uint8)):
            # The table is left full of other blocks' entries, which look like this one's.
            block = compressed(data, 2 * data.size + 16, table)
            assert decompressed(block, data.size) == data.tobytes()


@pytest.mark.parametrize("distance", [65534, 65535, 65536, 65537])
def test_a_match_reaches_no_further_than_the_format_allows(distance):
    data = np.zeros(distance + 300, np.uint8)
    data[:200] = data[distance : distance + 200] = np.random.default_rng(0).integers(1, 256, 200)
    block = compressed(data, data.size)
    assert decompressed(block, data.size) == data.tobytes()
    assert (len(block) < 600) == (distance <= 65535)


def test_a_block_that_does_not_fit_is_given_up():
    data = stretches(np.random.default_rng(0), 3000)
    block = compressed(data, 6000)
    assert {compressed(data, room) for room in range(len(block) + 20)} == {b"", block}


def test_blocks_are_no_larger_than_the_librarys_on_high_bytes():
    rng = np.random.default_rng(0)
    values = 2000 + np.cumsum(rng.normal(0, 30, 16384)) + rng.normal(0, 80, 16384)
    plane = (values.astype("<i2") >> 8).astype(np.uint8)
    assert 0 < len(compressed(plane, plane.size)) <= len(lz4.compress(plane))


def by_our_decoder(block, size):
    source = np.frombuffer(block, np.uint8)
    out = np.full(size + 64, GUARD, np.uint8)
    length = decompress(source.ctypes.data, out.ctypes.data, source.size, size)
    assert (out[size:] == GUARD).all()
    return out[:size].tobytes() if length == size else None


@pytest.mark.parametrize("seed", range(2))
def test_our_decoder_reads_the_librarys_blocks_and_stays_within_its_room(seed):
    rng = np.random.default_rng(seed)
    for size in (*range(1, 200), *rng.integers(300, 9000, 60), 200_000):
        periodic = np.resize(rng.integers(0, 256, rng.integers(1, 40), np.uint8), size)
        for data in (stretches(rng, size), periodic):
            block = lz4.compress(data)[4:]
            assert by_our_decoder(block, size) == data.tobytes()
            assert by_our_decoder(block[:-1], size) is None
            assert by_our_decoder(block, size - 1) is None
            damaged = bytearray(block)
            damaged[rng.integers(len(block))] = rng.integers(256)
            by_our_decoder(bytes(damaged), size)


@pytest.mark.parametrize("distance", [0, 2])
def test_our_decoder_refuses_a_match_before_the_start(distance):
    assert by_our_decoder(b"\x10a\x01\x00\x10b", 6) == b"aaaaab"
    assert by_our_decoder(b"\x10a%c\x00\x10b" % distance, 6) is None
