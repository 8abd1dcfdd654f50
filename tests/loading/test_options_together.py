"""Options of the loader that must hold beside one another."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, convert, noise, npy

import chunkify
from chunkify import augment as A


def first(store, windows, count, **options):
    return next(iter(chunkify.Loader(store, windows, count, seed=0, **options)))


def sides(*shape):
    label = np.zeros(shape, "u1")
    label[..., :4], label[..., -4:] = 1, 2
    return label


@pytest.mark.parametrize(("depth", "window"), [(1, 1), (5, 1), (1, 3)])
def test_a_mirror_across_one_slice_swaps_nothing(depth, window):
    shape = depth, 16, 16
    store = convert(image={"a": noise(*shape)}, label={"a": sides(*shape)}, patch=(window, 16, 16))
    windows = chunkify.RandomWindows(16)
    mirrored = first(store, windows, 16, augment=[A.Flip(0, p=1, swap=[(1, 2)])])
    np.testing.assert_array_equal(mirrored["label"], first(store, windows, 16)["label"])


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("step", [A.Shift(3), A.Shift(2.5), A.Rot90()], ids=repr)
def test_a_window_of_one_slice_stays_in_it(axis, step):
    store = convert({"a": np.indices((16, 16, 16), "f4")[axis]}, patch=8)
    size = tuple(1 if n == axis else 8 for n in range(3))
    batch = first(
        store, chunkify.ListedWindows("a", [(4, 4, 4)] * 20, size=size), 20, augment=[step]
    )
    assert (batch["image"] == 4).all()
    assert len(np.unique(batch["matrix"], axis=0)) > 1


def test_a_quarter_turn_out_of_a_slice_is_refused():
    store = convert({"a": noise(8, 8, 8)}, patch=(1, 8, 8))
    with pytest.raises(chunkify.UsageError, match="one voxel thick"):
        first(store, chunkify.RandomWindows(1), 1, augment=[A.Rot90((0, 1))])


@pytest.mark.parametrize("overlap", [None, "channels"])
def test_present_follows_swap(overlap):
    for case, classes in {"both": ("left", "right"), "one": ("left",)}.items():
        npy(f"images/{case}.npy", noise(16, 16))
        for number, name in enumerate(classes, 1):
            npy(f"masks/{case}/{name}.npy", (sides(16, 16) == number).astype("u1"))
    patterns = {"image": "images/{case}.npy", "label": "masks/{case}/{class}.npy"}
    store = convert(**patterns, optional="label", overlap=overlap, patch=16).select("one")
    steps = [A.Flip(-1, swap=[("left", "right")])]
    loader = chunkify.Loader(store, chunkify.RandomWindows(20), 20, augment=steps, seed=0)
    [batch] = loader
    shows_right = (batch["label"][:, 1] if overlap else batch["label"][:, 0] == 2).any(axis=(1, 2))
    present = dict(zip(loader.vocabulary["present"], batch["present"].T, strict=True))
    assert 0 < shows_right.sum() < 20
    np.testing.assert_array_equal(present["label:right"], shows_right)
    np.testing.assert_array_equal(present["label:left"], ~shows_right)


@pytest.mark.parametrize("label_map", [None, {1: 5, 2: 1}])
@pytest.mark.parametrize("augment", [None, [A.Flip(-1, swap=[(1, 2)])]])
def test_a_target_from_a_label_is_the_class_at_the_centre(augment, label_map):
    store = convert(image={"a": noise(9, 9)}, label={"a": sides(9, 9)}, patch=5)
    windows = chunkify.PointWindows.from_label()
    options = {"augment": augment, "label_map": label_map}
    batch = first(store, windows, 81, **options)
    np.testing.assert_array_equal(batch["target"], batch["label"][:, 0, 2, 2])
    alone = first(store, windows, 81, fields="image", **options)
    np.testing.assert_array_equal(alone["target"], batch["target"])


@pytest.mark.parametrize(
    ("targets", "swap", "expected"),
    [
        (["left", "right", "x"], [("left", "right")], [1, 0, 2]),
        ([3, 4, 5], {"target": [(3, 4)]}, [4, 3, 5]),
        ([1, 2, 0], [(1, 2)], [1, 2, 0]),  # Plain numbers are the label's.
    ],
)
def test_the_targets_of_points_follow_swap(targets, swap, expected):
    store = convert(image={"a": noise(9, 9)}, label={"a": sides(9, 9)}, patch=5)
    points = chunkify.PointWindows(row=[4] * 3, col=[4] * 3, target=targets)
    assert (
        first(store, points, 3, augment=[A.Flip(-1, p=1, swap=swap)])["target"].tolist() == expected
    )


@pytest.mark.parametrize(
    "options", [{"foreground": 1}, {"min_valid": 1}, {"foreground": 0.5, "min_valid": 1}]
)
def test_balance_holds_beside_other_options(options):
    for n in range(12):
        image, label = np.ones((32, 32), "f4"), np.zeros((32, 32), "u1")
        label[4:6, 4:6], label[20:24, 20:24] = 1, 2 * (n == 0)
        image[:, 10:] = np.nan if n >= 9 else 1
        npy(f"images/{n}.npy", image)
        npy(f"masks/{n}.npy", label)
    Path("a.csv").write_text("case,site\n" + "".join(f"{n},{n // 9}\n" for n in range(12)))
    store = convert(image="images/{case}.npy", label="masks/{case}.npy", attrs="a.csv")
    batch = first(
        store, chunkify.RandomWindows(3000, balance="site", **options), 3000, attrs="site"
    )
    assert batch["site"].mean() == pytest.approx(0.5, abs=0.03)


def test_each_balanced_data_set_takes_foreground_from_the_label_that_it_has():
    label = np.zeros((40, 40), "u1")
    label[30, 30] = 1
    for site in "abc":
        npy(f"{site}/images/{site}.npy", noise(40, 40))
        npy(f"{site}/masks/{site}.npy", label)
    labels = {site: f"{site}/masks/{{case}}.npy" for site in "ab"}
    store = convert(image="{attr:site}/images/{case}.npy", label=labels, optional=["a", "b"])
    batch = first(
        store, chunkify.RandomWindows(900, foreground=1, balance="site"), 900, label_fill=9
    )
    cases = np.array(batch["case"])
    assert [(cases == site).mean() for site in "abc"] == pytest.approx([1 / 3] * 3, abs=0.05)
    assert all((batch[site][cases == site, 0, 4, 4] == 1).all() for site in "ab")


@pytest.mark.parametrize("shape", [(200, 200), (48, 48, 48)])
@pytest.mark.parametrize("form", ["u1", "i4", "channels"])
def test_foreground_windows_are_centred_all_over_their_class(shape, form):
    label = np.zeros(shape, "u1")
    label[(slice(8, -8),) * len(shape)] = 1
    label *= noise(*shape, high=2).astype("u1")
    npy("masks/a/one.npy", label)
    npy("masks/a/two.npy", np.zeros_like(label))
    npy("a.npy", label.astype("i4") * (1000 if form == "i4" else 1))
    masks = {"label": "masks/{case}/{class}.npy", "overlap": form} if form == "channels" else {}
    store = convert(image="{case}.npy", patch=16, **masks or {"label": "{case}.npy"})
    starts = first(store, chunkify.RandomWindows(2000, foreground=1), 2000, fields="image")["start"]
    assert label[tuple((starts + 8).T)].all()
    assert len(np.unique(starts, axis=0)) > 1200


def test_foreground_in_a_view_of_blocks_finds_voxels_that_the_sample_missed():
    label = np.zeros((256, 256), "u1")
    label[:64] = 1
    label[96::64, 32::64] = 1  # One pixel in each other block.
    store = convert(image={"a": noise(256, 256)}, label={"a": label})
    for view in store.split(*[1 / 16] * 16, blocks=64):
        assert (
            first(view, chunkify.RandomWindows(8, foreground=1), 8)["label"]
            .any(axis=(1, 2, 3))
            .all()
        )


@pytest.mark.parametrize("channels_last", [False, True])
def test_valid_with_as_2d_covers_every_slice(channels_last):
    image = noise(9, 8, 8, dtype="f4")
    image[3, 2, 2] = np.nan
    windows = chunkify.ListedWindows("a", [(-2, 0, 0), (2, 0, 0)])
    options = {"as_2d": True, "valid": True, "image_fill": np.nan, "channels_last": channels_last}
    batch = first(convert({"a": image}, patch=(5, 8, 8)), windows, 2, **options)
    expected = np.isfinite(batch["image"]).all(axis=-1 if channels_last else 1, keepdims=True)
    np.testing.assert_array_equal(batch["valid"], expected)


@pytest.mark.parametrize(
    ("dtype", "base", "unit"), [("f8", 1e9, 1), ("i8", 2**40, 1), ("f8", 0, 1e-60)]
)
def test_percentiles_of_values_that_float32_cannot_hold(dtype, base, unit):
    small = noise(64, 64, high=100).astype(dtype)
    low, high = np.percentile(small, [2, 98])
    store = convert({"a": small * unit + base}, patch=64)
    got = first(store, chunkify.GridWindows(), 1, normalize="percentile")["image"][0, 0]
    np.testing.assert_allclose(got, (small.clip(low, high) - low) / (high - low), atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e20, 1e36])
@pytest.mark.parametrize(
    "step", [A.Gamma(1.5, 1.5, keep_stats=True), A.Contrast(0.5, 0.5)], ids=repr
)
def test_gamma_and_contrast_are_the_same_at_any_scale(step, scale):
    image = np.random.default_rng(0).random((64, 64), "f4")
    store = convert({"plain": image, "scaled": image * np.float32(scale)}, patch=64)
    plain, scaled = first(store, chunkify.GridWindows(), 2, augment=[step])["image"]
    np.testing.assert_allclose(scaled / np.float32(scale), plain, atol=1e-4)


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize(
    ("dtype", "nodata"), [("i8", 2**63 - 1), ("i8", -(2**63)), ("u8", 2**64 - 1), ("i8", 2**53 + 1)]
)
def test_nodata_of_64_bits_is_told_from_its_neighbour(dtype, nodata, declared):
    import h5py

    values = np.full((8, 8), nodata - 1 if nodata > 0 else nodata + 1, dtype)
    values[:2] = nodata
    with h5py.File("a.h5", "w") as file:
        file["x"] = values
        file["x"].attrs.update({"_FillValue": values[0, 0]} if declared else {})
    store = convert("a.h5", nodata=None if declared else nodata)
    valid = first(store, chunkify.GridWindows(), 1, valid=True)["valid"][0, 0]
    np.testing.assert_array_equal(valid, values != values[0, 0])
    np.testing.assert_array_equal(store["a"]["image"][0, 2:], values[2:])


@pytest.mark.parametrize("saved_at", [2, 9])
def test_a_peek_inside_a_loop_changes_no_resume(saved_at):
    store = convert({"a": noise(64, 64)})
    loader, resumed = (chunkify.Loader(store, chunkify.RandomWindows(80), 4, seed=1) for _ in "ab")
    starts = []
    for step, batch in enumerate(loader):
        starts.append(batch["start"])
        if step == 2:
            next(iter(loader))
        if step == saved_at:
            resumed.load_state_dict(loader.state_dict())
    starts += [batch["start"] for batch in loader]
    again = [batch["start"] for _ in range(2) for batch in resumed]
    np.testing.assert_array_equal(again, starts[saved_at + 1 :])


def test_a_forgotten_iterator_does_not_hold_the_state_back():
    loader = chunkify.Loader(convert({"a": noise(64, 64)}), chunkify.RandomWindows(8), 2)
    next(forgotten := iter(loader))
    list(loader)
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (2, 0)
    forgotten.close()


def landmarks(names):
    npy("p/a.npy", noise(8, 8))
    columns = ",".join(f"{name}_x,{name}_y" for name in names)
    Path("k.csv").write_text(f"case,{columns}\na{',1,2,5,3' * (len(names) // 2)}\n")
    return convert("p", label=npy("a.npy", sides(8, 8)), keypoints="k.csv")


def mirrored_points(store, **swap):
    steps = [A.Flip(-1, p=1, **swap)]
    return first(store, chunkify.CenteredWindows(None), 1, augment=steps)["keypoints"][0].tolist()


@pytest.mark.parametrize(
    "names",
    [
        ("left_eye", "right_eye"),
        ("Eye Left", "eye right"),
        ("LHand", "RHand"),
        ("hip_l", "hip_r"),
        ("LASI", "RASI"),
        ("left_eye_l", "right_eye_l"),
    ],
)
def test_flipping_left_and_right_keypoints_needs_their_pairs(names):
    store = landmarks(names)
    with pytest.raises(chunkify.UsageError, match="Flip would put the keypoint") as refusal:
        mirrored_points(store)
    assert f"swap={[names]}" in str(refusal.value)
    assert mirrored_points(store, swap=[names]) == [[3, 2], [2, 6]]
    assert mirrored_points(store, swap=[]) == [[2, 6], [3, 2]]


@pytest.mark.parametrize("names", [("left_eye", "nose"), ("heel", "heer")])
def test_other_keypoints_are_flipped_under_their_names(names):
    assert mirrored_points(landmarks(names)) == [[2, 6], [3, 2]]


def test_the_suggested_pairs_name_each_keypoint_once():
    store = landmarks(["left_eye_l", "left_eye_r", "right_eye_l", "right_eye_r"])
    with pytest.raises(chunkify.UsageError) as refusal:
        mirrored_points(store)
    pairs = ast.literal_eval(re.search(r"swap=(\[.*?\])", str(refusal.value))[1])
    assert sorted(name for pair in pairs for name in pair) == list(store.keypoints)


def test_classes_are_swapped_while_keypoints_keep_their_names():
    steps = [A.Flip(-1, p=1, swap={"label": [(1, 2)], "keypoints": []})]
    batch = first(landmarks(["left", "right"]), chunkify.CenteredWindows(None), 1, augment=steps)
    assert batch["keypoints"][0].tolist() == [[2, 6], [3, 2]]
    np.testing.assert_array_equal(batch["label"][0, 0], sides(8, 8))


def test_only_the_reports_run_the_preset_on_left_and_right_keypoints():
    store = landmarks(["left", "right"])
    with pytest.raises(chunkify.UsageError, match=r"nnunet\(size\)\.steps\[-1\]"):
        chunkify.Loader(store, chunkify.RandomWindows(2), augment="nnunet")
    assert cli("preview", "s.zarr", "--augment", "nnunet").exit_code == 0
    assert cli("bench", "s.zarr", "--augment", "nnunet", "--seconds", 0.1).exit_code == 0
