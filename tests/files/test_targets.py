import numpy as np
import pytest

from chunkify import ChunkifyWarning, SourceError
from chunkify.files.columns import as_targets


def targets(*cells):
    return as_targets(cells, lambda row: f"row {row}")


@pytest.mark.parametrize("odd", ["<0.1", "#DIV/0!", "3.5 m", "12%", "n.d.", "unknown", "05.5"])
def test_one_odd_cell_among_measurements_is_named(odd):
    with pytest.raises(SourceError, match=f"row 2 is '{odd}'"):
        targets("2.5", "10.25", odd, "NA", "31")


@pytest.mark.parametrize("cells", [("40", "50", "12 kg"), ("<1", "<1", "<1", "7"), (4, "#REF!")])
def test_so_is_one_among_whole_numbers(cells):
    with pytest.raises(SourceError, match="most of its column is numbers"):
        targets(*cells)


@pytest.mark.parametrize(
    "cells",
    [
        ("1", "2", "3a"),
        ("1.5", "2.5"),
        ("1", "2E5"),
        ("007", "8"),
        ("1700000000000001", "1700000000000002"),
    ],
)
def test_what_may_be_classes_gets_a_warning(cells):
    with pytest.warns(ChunkifyWarning, match="numbered as classes"):
        assert targets(*cells).values.tolist() == list(range(len(cells)))


@pytest.mark.parametrize(
    "cells", [("ash", "oak"), ("007", "008"), ("3a", "3b"), ("T1", "T2"), ("0", "a", "b")]
)
def test_classes_are_numbered_in_silence(cells):
    assert targets(*cells).vocabulary == list(cells)


@pytest.mark.parametrize("cells", [(1.7e9 + 0.5, 1.8e9), (2460000.1, 2460001.2)])
def test_a_timestamp_keeps_its_digits(cells):
    assert targets(*cells).values.tolist() == list(cells)


def test_amounts_in_one_unit_are_numbers():
    assert targets("2.5 m", "10 m").values.tolist() == [2.5, 10]
    assert targets("12kg", "7 kg").values.tolist() == [12, 7]


@pytest.mark.parametrize("cells", [("2 kg", "300 g"), ("1.5", "lost", "none", "unknown")])
def test_other_amounts_are_not_numbered_as_classes(cells):
    with pytest.raises(SourceError, match="may be an amount or a class"):
        targets(*cells)


def test_ordinary_numbers_keep_their_types():
    assert targets(1_700_000_001, None).values.tolist() == [1_700_000_001, 0]
    assert targets(1 / 3, 1.234e30, 7).values.dtype == np.float32
    for too_large in (10**30, 1e39):
        with pytest.raises(SourceError, match="row 1"):
            targets(1, too_large)
