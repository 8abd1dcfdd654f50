"""A zip archive gives the cases that unpacking it would give, or a plain refusal."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import convert, npy

from chunkify import SourceError


def archive_of(members):
    with zipfile.ZipFile("z.zip", "w") as archive:
        for name, value in members.items():
            archive.writestr(name, Path(npy("m.npy", np.full((8, 8), value))).read_bytes())
    return "z.zip"


@pytest.mark.parametrize(
    "name", ["x/./a.npy", "../a.npy", "x//a.npy", "/x/a.npy", "././x/../a.npy"]
)
def test_untidy_names(name):
    with zipfile.ZipFile(archive_of({name: 1, "b.npy": 2})) as archive:
        archive.extractall("unpacked")
    assert list(convert("z.zip")) == list(convert("unpacked", "unpacked.zarr"))


@pytest.mark.parametrize("other", ["./a.npy", "a.npy/b.npy"])
def test_members_that_would_replace_one_another_are_refused(other):
    with pytest.raises(SourceError, match=r"two members that unpack to a\.npy"):
        convert(archive_of({"a.npy": 1, other: 2}))


@pytest.mark.parametrize("name", ["IM0001", "a.npy"])
@pytest.mark.parametrize(
    ("change", "cause"), [({"flag_bits": 1}, "is encrypted"), ({"compress_type": 9}, "a method")]
)
def test_members_that_cannot_be_unpacked(name, change, cause):
    with zipfile.ZipFile("z.zip", "w") as archive:
        archive.writestr(name, bytes(300))
        for key, value in change.items():
            setattr(archive.getinfo(name), key, value)
    with pytest.raises(SourceError, match=f"z.zip .*{cause}.* Unpack it"):
        convert("z.zip")
