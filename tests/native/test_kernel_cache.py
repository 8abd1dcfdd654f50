import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import python

TYPES = ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8")
MEAN = """
import sys, numpy as np
from chunkify.store.kernel import moments
print("ready", flush=True)
sys.stdin.read()
for dtype in sys.argv[1:]:
    values = np.array([-100, -101] if dtype[0] != "u" else [200, 201], dtype)
    print(moments.moments(values)[1])
print(sum(moments._sums.entry.stats.cache_misses.values()))
"""
MEANS = [200.5 if dtype[0] == "u" else -100.5 for dtype in TYPES]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))


def means_and_compilations(*types, prelude=""):
    *means, misses = python("-c", prelude + MEAN, *types, input="").stdout.split()[1:]
    return list(map(float, means)), int(misses)


def test_eight_processes_compile_eight_types_at_once():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", MEAN, dtype], **pipes) for dtype in TYPES]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.close()
    for child, mean in zip(children, MEANS, strict=True):
        with child:
            assert float(child.stdout.readline()) == mean
    assert means_and_compilations(*TYPES) == (MEANS, 0)


def test_a_damaged_entry_costs_only_a_compilation():
    means_and_compilations(*TYPES[:5])
    empty, cut, flipped, swapped, other = Path("cache").rglob("*.nbc")
    os.truncate(empty, 0)
    os.truncate(cut, 1000)
    swapped.write_bytes(other.read_bytes())
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    assert means_and_compilations(*TYPES[:5]) == (MEANS[:5], 4)
    assert means_and_compilations(*TYPES[:5]) == (MEANS[:5], 0)


def test_another_processor_or_library_has_entries_of_its_own(monkeypatch):
    means_and_compilations("i2")
    older = "import numba, numpy; numpy.__version__ = '1.26.0'"
    assert means_and_compilations("i2", prelude=older) == ([-100.5], 1)
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert means_and_compilations("i2") == ([-100.5], 1)


def test_a_cache_that_cannot_be_written_costs_only_a_compilation():
    Path("cache/chunkify").touch()  # Nothing can be made under a file, even by root.
    assert means_and_compilations("i2") == ([-100.5], 1)
