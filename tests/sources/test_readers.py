from chunkify.sources.readers import stem


def test_a_name_loses_only_its_formats_suffix():
    names = ("a.seg.nrrd", "b.1.NII.GZ", "c.dcm", "d.unknown")
    assert list(map(stem, names)) == ["a", "b.1", "c", "d.unknown"]
