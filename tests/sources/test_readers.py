import pytest

from chunkify import SourceError
from chunkify.sources.place import Place
from chunkify.sources.readers import inspect, stem
from chunkify.sources.source import Hints


def test_a_url_is_refused_and_named_without_secrets():
    with pytest.raises(SourceError, match=r"^https://example\.org/a\.tif is a URL"):
        inspect(Place.of("https://me:secret@example.org/a.tif?token=1"), Hints())


def test_a_name_loses_only_its_formats_suffix():
    names = ("a.seg.nrrd", "b.1.NII.GZ", "c.dcm", "d.unknown")
    assert list(map(stem, names)) == ["a", "b.1", "c", "d.unknown"]
