"""Spatial steps against SciPy, through the matrix in the batch."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest
import warping
from helpers import (
    batch_of,
    convert,
    noise,
    npy,
    only,
    pairs,
    ramp,
    tiff,
    volume,
    window,
    windows_of,
)
from PIL import Image

import chunkify
from chunkify import CenteredWindows, ListedWindows, Loader, PointWindows, RandomWindows
from chunkify import augment as A
from chunkify.augment import reader
from chunkify.loading.batcher import Arrays
from chunkify.store.format.schema import DTYPES

SHAPES = {1: (700,), 2: (45, 300), 3: (21, 30, 38)}


def random_steps(rng, ndim):
    steps = [A.Flip(), A.Zoom(0.4, 2.5, p=0.6), A.Shift(9, p=0.5), A.Shift(3.5, p=0.3)]
    steps += [A.Rot90(), A.Rotate(180, p=0.5), A.Rotate(40, (0, 1), p=0.3)] if ndim > 1 else []
    return [steps[n] for n in rng.permutation(len(steps)) if rng.random() < 0.8]


@pytest.mark.parametrize("seed", range(24))
def test_any_warp_equals_scipy(seed, read_path):
    rng = np.random.default_rng(seed)
    ndim = 1 + seed % 3
    dtype = DTYPES[seed // 2]
    channels = int(rng.integers(1, 4))
    image = noise(channels, *SHAPES[ndim], dtype=dtype, seed=seed, high=120)
    if dtype.kind == "f":
        image[rng.random(image.shape) < 0.1] = rng.choice([np.nan, np.inf])
    label = noise(*SHAPES[ndim], seed=seed + 1, high=4) * (1 if seed % 4 else 1000)
    size = tuple(int(rng.integers(1, n + 8)) for n in SHAPES[ndim])
    store = convert(
        image=npy("i.npy", image), label=npy("l.npy", label), patch=(8,) * ndim, channel_axis=0
    )
    last = bool(seed // 3 % 2)
    labels = ("nearest", "linear")[seed // 6 % 2]
    options = {"channels_last": last, "dtype": ("f4", "f8")[seed % 5 == 0], "valid": True}
    steps = A.Pipeline(random_steps(rng, ndim), labels)
    batch = batch_of(store, steps, size=size, image_fill=-5, label_fill=9, **options)
    for row, matrix in enumerate(batch["matrix"]):
        keys = "image", "label", "valid"
        found = {key: np.moveaxis(batch[key][row], -1 if last else 0, 0) for key in keys}
        where = warping.places(matrix, size)
        clear = warping.is_clear(where)
        expected = np.stack([warping.linear(channel.astype(float), where, -5) for channel in image])
        np.testing.assert_allclose(found["image"][:, clear], expected[:, clear], atol=0.05)
        np.testing.assert_array_equal(found["valid"][0, clear], (expected >= 0).all(axis=0)[clear])
        classes = warping.nearest(label, where, 9)
        leads = True
        if labels == "linear":
            classes, leads = warping.heaviest(label, label > 0, where, 9)
        np.testing.assert_array_equal(found["label"][0, clear & leads], classes[clear & leads])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "i4"])
@pytest.mark.parametrize("last", [False, True])
def test_flips_and_quarter_turns_are_exact(dtype, last, read_path):
    image = noise(2, 9, 40, 50) if dtype[0] == "i" else (noise(2, 9, 40, 50) / 7).astype(dtype)
    store = convert(npy("a.npy", image), patch=(8, 8, 8), channel_axis=0)
    steps = [A.Flip(), A.Rot90(), A.Rot90((0, 2), p=0.3), A.Shift(4)]
    size = (6, 17, 32)
    batch = batch_of(store, steps, 40, size, dtype=dtype, channels_last=last, image_fill=-1)
    padded = np.pad(image, [(0, 0)] + [(40, 40)] * 3, constant_values=-1).astype(dtype)
    for found, matrix in zip(batch["image"], batch["matrix"], strict=True):
        expected = padded[:, *(warping.places(matrix, size).astype(int) + 40)]
        np.testing.assert_array_equal(np.moveaxis(found, -1 if last else 0, 0), expected)
    assert len(np.unique(batch["matrix"][:, :3, :3], axis=0)) > 12


def test_large_mirrored_batches_are_right():
    image = noise(70, 140, 140)
    batch = batch_of(convert(npy("a.npy", image), patch=64), [A.Flip()], 20)
    for found, start, matrix in zip(batch["image"], batch["start"], batch["matrix"], strict=True):
        mirrored = tuple(1 + np.flatnonzero(np.diag(matrix) < 0))
        np.testing.assert_array_equal(
            found, np.flip(window(image[None], start, [64] * 3), mirrored)
        )


def test_nodata_masks_and_label_maps_get_no_weight(read_path):
    image = noise(2, 40, 50, dtype="u2")
    label = noise(40, 50, dtype="u1", high=4)
    image[0, 10:20], label[:, 20:24] = 0, 255
    mask = np.full((40, 50), 255, "u1")
    mask[25:, 30:] = 0
    fields = {"a": tiff("a.tif", image, nodata=0)}
    fields["b"] = tiff("b.tif", image[1], edit=lambda file: file.write_mask(mask))
    store = convert(image=fields, label=tiff("l.tif", label, nodata=255))
    norm = chunkify.Normalize(mean=[500] * 3, std=[100] * 3, clip=(200, 800))
    steps = A.Pipeline([A.Rotate(180), A.Flip()], "linear")
    options = {"normalize": norm, "label_map": {3: 1}, "label_fill": 1, "image_fill": 7}
    batch = batch_of(store, steps, size=32, **options)
    planes = (np.clip([*image, image[1]], 200, 800) - 500.0) / 100
    planes[0, 10:20] = planes[2, 25:, 30:] = np.nan
    for row, matrix in enumerate(batch["matrix"]):
        where = warping.places(matrix, (32, 32))
        clear = warping.is_clear(where)
        found = np.concatenate([batch["a"][row], batch["b"][row]])
        expected = np.stack([warping.linear(plane, where, 7) for plane in planes])
        np.testing.assert_allclose(found[:, clear], expected[:, clear], atol=1e-3)
        classes, leads = warping.heaviest(np.where(label == 3, 1, label), label < 255, where, 1)
        assert (batch["label"][row, 0] == classes)[clear & leads].all()


@pytest.mark.parametrize("labels", ["nearest", "linear"])
@pytest.mark.parametrize("shape", [(60, 70, 90), (150, 400)])
def test_single_voxels_in_wide_classes_are_kept(labels, shape):
    label = (np.indices(shape)[-1] > 45).astype("u1")
    label[np.random.default_rng(0).random(shape) < 1e-4] = 2
    store = convert(image=npy("i.npy", label), label=npy("l.npy", label), patch=(8,) * len(shape))
    size = tuple(n - 17 for n in shape)
    steps = [A.Rotate(30, p=0.7), A.Zoom(0.8, 2), A.Flip()]
    batch = batch_of(store, A.Pipeline(steps, labels), 6, size)
    for [found], matrix in zip(batch["label"], batch["matrix"], strict=True):
        where = warping.places(matrix, size)
        classes = warping.nearest(label, where, 0)
        leads = True
        if labels == "linear":
            classes, leads = warping.heaviest(label, label < 9, where, 0)
        assert (found == classes)[warping.is_clear(where) & leads].all()
    assert (batch["label"] == 2).any()


def test_a_far_window_of_a_long_row_is_precise():
    store = convert(npy("a.npy", np.arange(3_000_000) % 2 * 1.0), patch=20_000)
    batch = batch_of(store, [A.Zoom(0.7, 0.9)], windows=ListedWindows("a", [(2_900_000,)]))
    where = warping.places(batch["matrix"][0], (20_000,))[0]
    np.testing.assert_allclose(batch["image"][0, 0], 1 - np.abs(where % 2 - 1), atol=1e-4)


@pytest.mark.parametrize("step", [A.Rotate(40), A.Rotate(180, (0, 2))])
def test_a_rotation_is_rigid_in_the_world(step):
    sheared = [[1, 0, 0], [0, 0.96, 0], [0, 0.28, 1]]
    store = convert(volume("a.nrrd", noise(9, 9, 9), spacing=(0.5, 0.8, 4), direction=sheared))
    world = only(store).affine[:3, :3]
    batch = batch_of(store, [step])
    for matrix, start in zip(batch["matrix"], batch["start"], strict=True):
        turn = world @ matrix[:3, :3] @ np.linalg.inv(world)
        np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=1e-9)
        np.testing.assert_allclose((matrix @ [3.5, 3.5, 3.5, 1])[:3], start + 3.5)
        assert np.trace(turn) < 2.9999


def test_draws_fill_their_ranges_with_their_chances():
    store = convert(npy("a.npy", noise(9, 9)), patch=2)

    def matrices(step):
        return batch_of(store, [step], 4000, windows=ListedWindows("a", [(0, 0)] * 4000))["matrix"]

    turned = matrices(A.Rotate(30, p=0.25))
    angles = np.degrees(np.arctan2(turned[:, 1, 0], turned[:, 0, 0]))
    assert np.mean(angles != 0) == pytest.approx(0.25, abs=0.03)
    for found, quartiles in (
        (angles[angles != 0] / 30, (-1, -0.5, 0, 0.5, 1)),
        (1 / matrices(A.Zoom(1, 2))[:, 0, 0], (1, 1.25, 1.5, 1.75, 2)),
        (matrices(A.Zoom(1, 2, inverse=True))[:, 1, 1], (1, 1.25, 1.5, 1.75, 2)),
        (matrices(A.Shift((0, 1.0)))[:, 1, 2], (-1, -0.5, 0, 0.5, 1)),
    ):
        np.testing.assert_allclose(np.percentile(found, range(0, 101, 25)), quartiles, atol=0.08)
    assert set(matrices(A.Shift(2))[:, :2, 2].ravel()) == {-2, -1, 0, 1, 2}
    signs = matrices(A.Flip(-1, p=0.2))[:, [0, 1], [0, 1]]
    assert (signs < 0).mean(axis=0) == pytest.approx([0, 0.2], abs=0.03)


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_an_elastic_warp_is_smooth_bounded_and_followed_by_the_centre(ndim, read_path):
    size = (24,) * ndim
    store = convert(npy("a.npy", np.indices((70,) * ndim, "f4")), patch=size, channel_axis=0)
    steps = [A.Elastic(4, 10), A.Zoom(0.8, 1.2), *[A.Rotate(30)] * (ndim > 1)]
    for seed in range(4):
        [batch] = Loader(store, CenteredWindows(None), augment=steps, seed=seed)
        [where], [matrix], [center] = batch["image"], batch["matrix"], batch["center"]
        bend = np.tensordot(
            np.linalg.inv(matrix[:-1, :-1]), where - warping.places(matrix, size), 1
        )
        assert 0.3 < np.abs(bend).max() <= 4
        assert max(np.abs(np.diff(bend, 2, axis)).max() for axis in range(1, 1 + ndim)) < 0.16
        assert np.linalg.norm(where[:, *center] - 35) < 0.75 * ndim**0.5


def test_a_point_stays_under_its_center():
    label = np.zeros((40, 40), "u1")
    label[3, 30] = 1
    store = convert(image=npy("i.npy", noise(40, 40)), label=npy("l.npy", label))
    points = PointWindows(row=[3] * 30, col=[30] * 30, edge="shift")
    batch = batch_of(store, [A.Flip(), A.Rot90(), A.Shift(1)], 30, windows=points)
    assert batch["center"].dtype == np.int64
    assert batch["center"].tolist() == np.argwhere(batch["label"][:, 0])[:, 1:].tolist()


@pytest.mark.parametrize("shape", [(300, 500), (480, 200), (20, 30)])
def test_a_resized_crop_is_pillows_and_does_not_alias(shape, read_path):
    y, x = np.indices(shape)
    picture = (100 * (x % 2) + 50 * np.sin(y / 19) + 50 * np.cos(x / 23)).astype("f4")
    store = convert(npy("a.npy", picture), patch=32)
    batch = batch_of(store, [A.ResizedCrop((0.5, 1), (0.5, 2))], 20)
    for [found], matrix in zip(batch["image"], batch["matrix"], strict=True):
        (top, left), (bottom, right) = (matrix[:2] @ [n, n, 1] + 0.5 for n in (-0.5, 31.5))
        assert min(top, left, shape[0] - bottom, shape[1] - right) > -1e-9
        assert 0.5 - 1e-9 <= (right - left) / (bottom - top) <= 2 + 1e-9
        assert (right - left) * (bottom - top) >= 0.5 * picture.size
        box = np.clip([left, top, right, bottom], 0, shape[::-1] * 2).tolist()
        expected = np.array(Image.fromarray(picture).resize((32, 32), Image.BILINEAR, box))
        np.testing.assert_allclose(found[1:-1, 1:-1], expected[1:-1, 1:-1], atol=2)
    assert len(np.unique(batch["matrix"], axis=0)) > 15


def test_the_windows_are_those_without_augmenting():
    store = convert(**pairs()[1])
    windows = RandomWindows(40, foreground=0.5)
    plain, augmented = (
        Loader(store, windows, 8, seed=1, augment=augment) for augment in (None, "nnunet")
    )
    assert windows_of(plain) == windows_of(augmented)


@pytest.mark.parametrize(
    "windows", [RandomWindows(300), chunkify.GridWindows(0.5), PointWindows.from_label()]
)
def test_no_voxel_comes_from_the_other_side_of_a_split(windows):
    label = npy("l.npy", noise(64, 64, high=3))
    sides = convert(image=npy("a.npy", ramp(64, 64)), label=label).split(0.5, 0.5, blocks=16)
    seen = []
    for side in sides:
        loader = Loader(side, windows, 64, augment=[A.Rot90(), A.Shift(6)], image_fill=np.nan)
        values = np.concatenate([batch["image"].ravel() for batch in loader])
        seen.append(set(values[~np.isnan(values)].tolist()))
    assert not seen[0] & seen[1]
    assert len(seen[0] | seen[1]) > 0.7 * 64 * 64


def test_a_records_padding_stays_padding():
    image = noise(12, 12)
    store = convert(npy("a.npy", image))
    crop = {"image_path": "a.npy", "y_start": 4, "y_end": 8, "x_start": 4, "x_end": 8, "pad": 2}
    batch = batch_of(store, [A.Flip(p=1)], windows=ListedWindows.from_records([crop]))
    np.testing.assert_array_equal(batch["image"][0, 0], np.flip(np.pad(image[4:8, 4:8], 2)))


def test_only_the_chunks_that_a_turned_window_touches_are_read(monkeypatch):
    store = convert(npy("a.npy", noise(200, 200)), patch=(4, 160), chunks=4)
    readers = []
    monkeypatch.setattr(reader.AugmentingReader, "close", lambda self: readers.append(self))
    [batch] = Loader(store, CenteredWindows(None), augment=[A.Rotate(60)], seed=3)
    where = warping.places(batch["matrix"][0], (4, 160)).reshape(2, -1)
    corners = [np.floor(where.T) + step for step in itertools.product((0, 1), repeat=2)]
    touched = len(np.unique(np.concatenate(corners) // 4, axis=0))
    assert touched <= readers[0].chunks_decoded < 1.3 * touched < np.ptp(where, axis=1).prod() / 32


@pytest.mark.parametrize("poison", [0, 0x41, 0xFF])
def test_what_was_in_the_boxes_before_changes_nothing(poison, monkeypatch):
    store = convert(**pairs(1, (30, 40, 40))[1], patch=16, chunks=4)
    steps = A.Pipeline(
        [A.Rotate(180), A.Elastic(3, 8, p=0.5), A.Zoom(0.5, 3), A.Shift(30)], "linear"
    )
    clean = batch_of(store, steps, 60)
    monkeypatch.setattr(reader, "aligned_bytes", lambda size: np.full(size, poison, np.uint8))
    np.testing.assert_equal(batch_of(store, steps, 60), clean)


@pytest.mark.parametrize("guarded", ["before", "after"])
@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_no_matrix_makes_a_warp_read_outside_its_box(guarded):
    """The boxes lie against a page that may not be read, so a stray load ends the process."""
    store = convert(**pairs(1, (30, 40, 40))[1], patch=(5, 17, 19))
    steps = A.Pipeline([A.Rotate(30), A.Elastic(3, 8, p=0.5)], "linear")
    pipeline = Loader(store, RandomWindows(1), augment=steps, valid=True)._pipeline
    batcher = pipeline.batcher(Arrays())
    rng = np.random.default_rng(0)
    wild = [0, 0.5, 1, -1, 3.3, 39.5, 1e4, -3e9, 1e30, 1e300, np.inf, -np.inf, np.nan]
    for job in pipeline.jobs(batcher, np.arange(300), 0, 0, 1):
        samples = job.windows.augmented
        samples["matrix"] = np.where(
            rng.random((3, 4)) < 0.3, rng.choice(wild, (3, 4)), samples["matrix"]
        )
        size = pipeline.spec.augmentation.scratch_bytes(samples)[0]
        pages = mmap.mmap(-1, (size // mmap.PAGESIZE + 3) * mmap.PAGESIZE)
        memory = np.frombuffer(pages, np.uint8)
        for page in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), len(page), 0) == 0
        usable = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
        with batcher.reader._scratch(samples) as scratch:
            boxes = usable[:size] if guarded == "before" else usable[-size:]
        pipeline.spec.augmentation.scratches[:] = [scratch._replace(boxes=boxes)]
        batcher.fill(job, slice(0, 1))
        assert pipeline.spec.augmentation.scratches[0].boxes is boxes
        assert set(np.unique(job.arrays[1])) <= {0, 1, 2}
