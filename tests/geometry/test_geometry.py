import itertools

import numpy as np
import pytest
import rasterio
import SimpleITK as sitk
from helpers import itk_affine, itk_image, noise

from chunkify import UsageError
from chunkify.geometry import boxes, grids
from chunkify.geometry.grids import Grid


def volume_grid(image):
    return Grid(image.GetSize()[::-1], itk_affine(image), "volume")


@pytest.mark.parametrize("code", ["LPS", "RAS", "PIR", "SLA"])
def test_reorienting_equals_simpleitks(code):
    image = itk_image(noise(3, 4, 5))
    found = volume_grid(image).reorient(code)
    expected = volume_grid(sitk.DICOMOrient(image, code))
    assert (found.shape, found.orientation) == (expected.shape, code)
    np.testing.assert_allclose(found.affine, expected.affine)
    assert grids.placement(volume_grid(image), found) is not None


def test_a_rasters_grid_places_pixels_as_rasterio_does():
    transform = rasterio.Affine(10, 2, 500, 3, -10, 900)
    grid = Grid.from_transform((4, 6), tuple(transform), None)
    np.testing.assert_allclose(
        grid.affine @ [2, 5, 1], [*rasterio.transform.xy(transform, 2, 5), 1]
    )
    np.testing.assert_allclose(grid.resize((8, 3)).transform, (20, 1, 500, 6, -5, 900))


@pytest.mark.parametrize(("shift", "same", "placed"), [(0.01, 1, 1), (0.5, 0, 0), (2, 0, 1)])
def test_grids_are_compared_in_voxels(shift, same, placed):
    grid = volume_grid(itk_image(noise(3, 4, 5)))
    moved = np.eye(4)
    moved[0, 3] = shift
    other = grid.remap(grid.shape, moved)
    assert grids.same_grid(grid, other) == same
    assert (grids.placement(grid, other) is not None) == placed


def test_tiles_cover_a_box_once_and_are_cut_at_multiples():
    covered = np.zeros((12, 12), int)
    for tile in boxes.tiles((slice(3, 11), slice(0, 5)), (4, 4)):
        covered[tile] += 1
        assert all(part.start // 4 == (part.stop - 1) // 4 for part in tile)
    assert covered[3:11, :5].all()
    assert covered.sum() == 40


@pytest.mark.parametrize(
    ("voxels", "order", "slab"), [(1, (), (4, 4)), (500, (), (12, 40)), (500, (1, 0), (100, 4))]
)
def test_a_slab_is_contiguous_in_the_files_order(voxels, order, slab):
    assert boxes.slab_shape((100, 40), (4, 4), voxels, order) == slab


def test_box_sums_equal_slicing():
    counts = noise(4, 5)
    ends = list(itertools.product(range(5), range(6)))
    found = boxes.box_sums(boxes.running_sums(counts), np.array(ends) // 2, np.array(ends))
    assert found.tolist() == [counts[y // 2 : y, x // 2 : x].sum() for y, x in ends]


def test_sizes_as_people_write_them():
    assert boxes.parse_extent(" 32 x ALL", "size") == (32, None)
    assert boxes.parse_extent(np.int64(7), "size", 3) == (7, 7, 7)
    for wrong in (0, 1.5, "1,2,3,4", 2**31, ""):
        with pytest.raises(UsageError, match="size cannot be"):
            boxes.parse_extent(wrong, "size")
