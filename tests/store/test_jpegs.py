"""`--codec jpeg`, beside Pillow, zarr-python and the lossless codec."""

import io
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr
from helpers import batch_of, cli, convert, noise, npy, only, picture, shards_of, whole_batch
from PIL import Image, ImageOps
from scipy import ndimage

import chunkify
from chunkify import ChunkifyWarning, DamagedStoreError, SourceError
from chunkify import augment as A
from chunkify.store.read import open_shards

RGB = "red,green,blue"


def photo(height, width, seed=0):
    coarse = noise(height // 24 + 2, width // 24 + 2, 3, dtype="f4", seed=seed, high=255)
    return ndimage.zoom(coarse, (24, 24, 1), order=1)[:height, :width].astype("u1")


def save(path, pixels, turn=1, **options):
    exif = Image.Exif()
    exif[274] = turn
    return picture(path, pixels, exif=exif, **{"quality": 92} | options)


def shown(file):
    return np.array(ImageOps.exif_transpose(Image.open(file)).convert("RGB")).transpose(2, 0, 1)


def album(count=10):
    """Pictures of many sizes and turns, some grey, progressive or CMYK, each with a mask."""
    for n in range(count):
        kind = [
            {},
            {"mode": "L"},
            {"progressive": True},
            {"mode": "CMYK"},
            {"subsampling": 0, "restart_marker_rows": 1},
        ][n % 5]
        path = save(f"in/{n}.jpg", photo(70 + 9 * n, 131 - 4 * n, n), n % 8 + 1, **kind)
        picture(f"masks/{n}.png", (shown(path)[0] > 128).astype("u1"))
    return {"image": "in/{case}.jpg", "label": "masks/{case}.png", "channels": RGB, "exif": "apply"}


def lossless_twin(store):
    arrays = {
        field: {name: case[field][...] for name, case in store.items()} for field in store.fields
    }
    return convert(output="twin.zarr", patch=store.patch, channel_axis=0, **arrays)


def test_each_file_is_kept_and_reads_as_pillow_shows_it(read_path):
    store = convert(**album(), codec="jpeg")
    for name, case in store.items():
        field = case["image"]
        file = Path(f"in/{name}.jpg")
        assert field.jpeg == file.read_bytes()
        tolerance = int(Image.open(file).mode == "CMYK")
        np.testing.assert_allclose(field[...], shown(file), atol=tolerance)
        np.testing.assert_array_equal(field[1:, 5:40, ::-3], field[...][1:, 5:40, ::-3])
        np.testing.assert_array_equal(case["label"][0], Image.open(f"masks/{name}.png"))
        np.testing.assert_allclose(field.stats.mean, field[...].mean(axis=(1, 2)))
        row = zarr.open_array(field.path, mode="r")[field.stack_index]
        np.testing.assert_array_equal(shown(io.BytesIO(row.tobytes())), shown(file))
    assert store["0"]["label"].jpeg is None
    assert cli("verify", "s.zarr", "--sources").exit_code == cli("info", "s.zarr").exit_code == 0


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": "zscore", "valid": True, "channels_last": True},
        {"dtype": "uint8", "augment": [A.Flip(), A.Rot90()]},
        {"augment": "nnunet", "valid": True, "dtype": "float16"},
        {"augment": [A.ResizedCrop(), A.Rotate(20)], "deep_supervision": [0.5]},
    ],
    ids=["plain", "exact", "nnunet", "crop"],
)
def test_batches_are_those_of_a_lossless_store(options, read_path):
    store = convert(**album(), codec="jpeg", patch=80)
    windows = chunkify.RandomWindows(200, foreground=0.3)
    loaders = (
        chunkify.Loader(s, windows, 100, seed=0, **options) for s in (store, lossless_twin(store))
    )
    for found, expected in zip(*loaders, strict=True):
        np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("size", [20, 45, 90])
def test_a_crop_from_a_smaller_scale_shows_the_same_part(turn, size, read_path):
    rows, columns = np.indices((251, 243))
    ramps = np.stack([rows, columns, rows * 0], axis=-1).astype("u1")
    store = convert(
        save("a.jpg", ramps, turn, quality=100, subsampling=0), codec="jpeg", patch=size
    )
    steps = [A.ResizedCrop((0.5, 1)), A.Flip()]
    found, expected = (batch_of(s, steps, 8) for s in (store, lossless_twin(store)))
    np.testing.assert_array_equal(found["matrix"], expected["matrix"])
    errors = (found["image"] - expected["image"])[:, :2, 1:-1, 1:-1]
    assert 0 < np.abs(errors).max() < 2.5  # In pixels of the file, since the colours are ramps.
    assert np.abs(errors.mean(axis=(2, 3))).max() < 0.3


def test_a_changed_picture_is_encoded_and_keeps_its_mask():
    alpha = np.where(np.arange(96) < 30, 0, 255).astype("u1") * np.ones((80, 1), "u1")
    picture("in/a.png", np.dstack([photo(80, 96), alpha]))
    save("in/b.jpg", photo(160, 192))
    store = convert("in", codec="jpeg", resize=(80, 96), patch=32)
    expected = convert("in", "t.zarr", resize=(80, 96), patch=32)
    for name, case in store.items():
        assert np.abs(case["image"][...] - expected[name]["image"][...].astype(int)).mean() < 3
        assert Image.open(io.BytesIO(case["image"].jpeg)).size == (96, 80)
    np.testing.assert_array_equal(whole_batch(store)["valid"][0, 0], alpha > 0)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


@pytest.mark.parametrize(
    "values", [noise(20, 20), noise(4, 20, 20, dtype="u1")], ids=["int16", "3D"]
)
def test_what_a_jpeg_cannot_hold_is_refused(values):
    with pytest.raises(SourceError, match=r"a\.npy.*Drop codec='jpeg'"):
        convert(npy("a.npy", values), codec="jpeg")


@pytest.mark.parametrize("harm", [lambda data: data[:-900], lambda data: data[:1500] + data[2500:]])
def test_a_damaged_picture_is_refused_by_name(harm):
    files = album(3)
    Path("in/0.jpg").write_bytes(harm(Path("in/0.jpg").read_bytes()))
    with pytest.raises(SourceError, match=r"in/0\.jpg cannot be read"):
        convert(**files, codec="jpeg")
    with pytest.warns(ChunkifyWarning, match="0.jpg"):
        assert list(convert(**files, codec="jpeg", skip_bad=True)) == ["1", "2"]


def test_stray_bytes_between_a_files_parts_are_no_damage():
    data = Path(save("a.jpg", photo(64, 64))).read_bytes()
    Path("b.jpg").write_bytes(data.replace(b"\xff\xda", b"\0\0\0\xff\xda") + b"trailer")
    np.testing.assert_array_equal(
        only(convert("b.jpg", codec="jpeg"))["image"][...], shown("a.jpg")
    )


def test_an_update_adds_pictures_and_a_repair_mends_them():
    convert(**album(3), codec="jpeg")
    store = convert(**album(5), codec="jpeg")
    assert len(store) == 5 and store["4"]["image"].jpeg == Path("in/4.jpg").read_bytes()
    for shard in shards_of():
        data = bytearray(shard.read_bytes())
        data[100] ^= 1
        shard.write_bytes(data)
    with pytest.raises(DamagedStoreError, match="checksum"):
        for case in chunkify.open("s.zarr").values():
            case["image"][...]
    assert cli("verify", "s.zarr").exit_code == 1
    convert(image="in/{case}.jpg", label="masks/{case}.png", patch=None, repair=True)
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


@pytest.mark.parametrize("cache", [None, "cache"])
def test_a_remote_store_gives_the_same_batches(http, cache):
    local = convert(**album(), codec="jpeg")
    steps = [A.ResizedCrop(), A.Flip()]
    np.testing.assert_equal(batch_of(chunkify.open(http.url, cache), steps), batch_of(local, steps))


def test_the_forecast_names_the_codec():
    for n in range(4):
        save(f"in/{n}.jpg", photo(500, 600, n), quality=70)
    with pytest.warns(ChunkifyWarning, match="codec='jpeg'"):
        convert("in")
    plan = cli("convert", "in", "-o", "t.zarr", "--patch", "64", "--codec", "jpeg", "--dry-run")
    assert "JPEGs, each decoded whole" in plan.output


def test_a_prediction_from_jpegs_is_lossless():
    store = convert(**album(3), codec="jpeg", patch=32)
    found = chunkify.predict(lambda x: x[:, :1], store, "found.zarr", normalize=None, quiet=True)
    np.testing.assert_allclose(found["1"]["prediction"][0], store["1"]["image"][0], atol=1e-3)


def test_a_shard_that_another_thread_is_opening_is_not_taken_for_damaged(monkeypatch):
    store = convert(picture("a.jpg", photo(24, 24)), codec="jpeg")
    publish = open_shards.publish_shard
    results = []

    def read():
        results.append(only(store)["image"][...])

    rival = threading.Thread(target=read)

    def publish_late(*arguments, **options):
        rival.start()
        rival.join(0.3)  # It should wait for this thread.
        publish(*arguments, **options)

    monkeypatch.setattr(open_shards, "publish_shard", publish_late)
    read()
    rival.join()
    np.testing.assert_array_equal(*results)
