"""SimpleITK's first use, on two threads at once."""

import os

import pytest
import SimpleITK as sitk
from helpers import python

# Without the warm-up, about one such process in ten crashes, or hangs when it exits.
RACES = """
import ctypes, os, signal, threading, time
import SimpleITK
from chunkify.sources.formats.itk import read_information

def read(core, start):
    os.sched_setaffinity(0, {core})
    time.sleep(max(0, start - time.perf_counter()))
    sizes.append(read_information("a.dcm", "GDCMImageIO").Execute().GetSize())

cores = sorted(os.sched_getaffinity(0))
for _ in range(60):
    if not os.fork():
        signal.alarm(60)
        sizes, start = [], time.perf_counter() + 0.01
        threads = [threading.Thread(target=read, args=(cores[n], start)) for n in (0, -1)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        ctypes.CDLL(None).exit(sizes != [(8, 8, 1)] * 2)  # This runs ITK's destructors.
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="pins threads to cores")
def test_two_threads_may_both_be_the_first_to_use_it():
    sitk.WriteImage(sitk.Image([8, 8], sitk.sitkInt16), "a.dcm")
    done = python("-c", RACES, check=False)
    assert done.returncode == 0, done.stderr
