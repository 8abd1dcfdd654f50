import numpy as np
import pytest
from helpers import noise

from chunkify.geometry.boxes import tiles, whole
from chunkify.spec.roles import IMAGE, LABEL
from chunkify.store.format import statistics
from chunkify.store.format.moments import physical
from chunkify.store.format.records import BAND
from chunkify.store.format.schema import FieldSpec
from chunkify.store.write import gathering

SHAPE = (70, 90)
IMAGE_DATA = noise(2, *SHAPE, high=9) - 3
LABEL_DATA = noise(1, *SHAPE, high=4, seed=1)


@pytest.fixture(params=[SHAPE, (16, 25)], ids=["one slab", "many slabs"])
def merged(request):
    def gathered(box):
        fields = [
            gathering.Values(FieldSpec(role.name, role, ()), data[:, *box].copy(), None, nodata)
            for role, data, nodata in (
                (IMAGE, IMAGE_DATA, np.array([5, np.nan])),
                (LABEL, LABEL_DATA, np.array([3])),
            )
        ]
        return gathering.gather(fields, box, SHAPE)

    return statistics.merge([gathered(box) for box in tiles(whole(SHAPE), request.param)], 50)


def test_moments_equal_numpys_with_any_scale(merged):
    bands = np.array([(5, -0.5, 7), (np.nan, 2, 0)], BAND)
    found = physical(merged["image/moments"], bands)
    for row, values, band in zip(found, IMAGE_DATA, bands, strict=True):
        real = values[values != band["nodata"]] * band["scale"] + band["offset"]
        expected = [real.size, real.mean(), real.var() * real.size, 0, real.min(), real.max()]
        np.testing.assert_allclose(row, expected)


def test_classes_are_counted_and_their_positions_hold_them(merged):
    found = statistics.class_positions(merged, "label")
    assert list(found) == [1, 2]
    for number, (count, positions) in found.items():
        assert count == (number == LABEL_DATA).sum()
        assert 32 <= len(set(positions)) == len(positions) <= 50
        assert (LABEL_DATA.ravel()[positions] == number).all()


def test_invalid_voxels_are_counted_by_cell(merged):
    cells = tiles(whole(SHAPE), (32, 32))
    assert merged["invalid"].tolist() == [
        [number, (IMAGE_DATA[0][cell] == 5).sum()] for number, cell in enumerate(cells)
    ]
