import numpy as np
import pytest

from chunkify import SourceError
from chunkify.sources.place import Place
from chunkify.sources.readers import Hints, inspect, stem


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("https://me:secret@example.org/a.tif?token=1", "https://example.org/a.tif is a URL"),
        (np.zeros(3), "The ndarray is an array in memory"),
    ],
)
def test_a_place_that_no_reader_takes_is_named_without_secrets(given, message):
    with pytest.raises(SourceError) as caught:
        inspect(Place.of(given), Hints())
    assert str(caught.value).startswith(message)


def test_a_name_loses_only_its_formats_suffix():
    names = ("a.seg.nrrd", "b.1.NII.GZ", "c.dcm", "d.unknown")
    assert list(map(stem, names)) == ["a", "b.1", "c", "d.unknown"]
