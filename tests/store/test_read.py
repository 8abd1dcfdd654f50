import gc
import os
import pickle
import platform
import sys
import warnings

import numpy as np
import psutil
import pytest
import zarr
from helpers import convert, noise, npy, only, pairs, python, ramp, tiff, window

import chunkify
from chunkify.store.format.outputs import Input, Op, Output
from chunkify.store.kernel import self_test
from chunkify.store.read import held_files, open_shards, reader
from chunkify.store.store import as_view

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?"]


def random_array(rng, shape, dtype):
    """Every bit pattern, with a compressible part and a constant part."""
    dtype = np.dtype(dtype)
    array = rng.integers(
        0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8
    ).view(dtype)[..., 0]
    if dtype.char == "d":
        array[np.abs(np.nan_to_num(array)) > 1e30] = 0.5
    array[..., : shape[-1] // 3] = rng.integers(0, 2, array[..., : shape[-1] // 3].shape)
    array[:, : shape[1] // 2] = 1
    return array


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(36))
def test_any_window_equals_numpy(read_path, seed):
    rng = np.random.default_rng(seed)
    ndim = seed // 12 + 1
    shape = rng.integers(1, (0, 900, 70, 26)[ndim], ndim)
    array = random_array(rng, (rng.integers(1, 4), *shape), DTYPES[seed % 12])
    chunks = rng.integers(1, (0, 400, 40, 12)[ndim], ndim)
    options = {
        "chunks": chunks,
        "shards": chunks * rng.integers(2, 6, ndim),
        "codec": ("fast", "small")[seed % 5 == 0],
    }
    store = convert(npy("a.npy", array), patch=[8] * ndim, channel_axis=0, **options)
    field = store["a"]["image"]
    assert field.dtype == array.dtype
    assert field[...].tobytes() == array.tobytes()
    assert zarr.open_array(field.path, mode="r")[...].tobytes() == array.tobytes()
    if sys.platform != "win32":  # tensorstore aborts under Wine.
        import tensorstore

        other = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{field.path}"}).result()
        assert other.read().result().tobytes() == array.tobytes()
    size = rng.integers(1, 30, ndim)
    starts = rng.integers(1 - size, shape, (6, ndim))
    last = bool(seed % 2)
    [batch] = chunkify.Loader(
        store,
        chunkify.ListedWindows("a", starts, size),
        6,
        image_fill=-7,
        channels_last=last,
        valid=True,
    )
    real = np.where(np.isfinite(array), array.astype(np.float32), np.float32(-7))
    for row, start in enumerate(starts):
        assert (
            store["a"].read(start, size)["image"].tobytes() == window(array, start, size).tobytes()
        )
        image, valid = (
            np.moveaxis(batch[key][row], -1 if last else 0, 0) for key in ("image", "valid")
        )
        np.testing.assert_array_equal(image, window(real, start, size, -7))
        np.testing.assert_array_equal(valid, window(np.isfinite(array).all(0)[None], start, size))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f2", "f4", "f8"])
def test_both_paths_normalise_to_the_same_bits(dtype, monkeypatch):
    store = convert(
        npy("a.npy", noise(2, 40, 40, dtype=dtype, high=200)), patch=(16, 16), channel_axis=0
    )
    normalize = chunkify.Normalize([3.3, 90], [0.7, 41], clip=(20.5, 170))
    batches = []
    for portable in "01":
        monkeypatch.setenv("CHUNKIFY_PORTABLE", portable)
        batches += chunkify.Loader(store, chunkify.RandomWindows(9, seed=0), 9, normalize=normalize)
    assert batches[0]["image"].tobytes() == batches[1]["image"].tobytes()


@pytest.mark.parametrize("target", ["f4", "f8"])
@pytest.mark.parametrize("stored", ["u1", "i2", "i4", "f4", "f8"])
@pytest.mark.parametrize("width", [64, 50])
def test_batches_written_past_the_cache_equal_numpy(stored, target, width, monkeypatch):
    monkeypatch.setattr(reader, "STREAM_BYTES", 0)
    array = noise(2, 24, 160, dtype=stored, high=200)
    array[:, :8] = 3
    store = convert(tiff("a.tif", array, nodata=7), chunks=(4, 32))
    starts = [(y, x) for y in (-3, 0, 5, 20) for x in (-16, -5, 0, 16, 32, 41, 128)]
    windows = chunkify.ListedWindows("a", starts, (8, width))
    normalize = chunkify.Normalize([1, 2], [4, 8])
    [batch] = chunkify.Loader(store, windows, 28, normalize=normalize, dtype=target, image_fill=-9)
    scaled = (array.astype(target) - [[[1]], [[2]]]) / [[[4]], [[8]]]
    for image, start in zip(batch["image"], starts, strict=True):
        expected = window(np.where(array == 7, -9, scaled), start, (8, width), -9)
        np.testing.assert_array_equal(image, expected)


def test_every_float16_is_read_exactly():
    halves = np.arange(65536, dtype="u2").view("f2")
    store = convert(npy("a.npy", halves), patch="all")
    [batch] = chunkify.Loader(store, chunkify.GridWindows())
    assert (
        batch["image"].tobytes() == np.where(np.isfinite(halves), halves, 0).astype("f4").tobytes()
    )


def test_basic_indexing_is_numpys():
    array = ramp(2, 9, 11, 13)
    field = only(convert(npy("a.npy", array), patch=4, channel_axis=0))["image"]
    keys = np.s_[0, -1, ..., (1, 2, 3, 4), (..., 3), (None, 0, None), 5:2, ::-1, :, 100:]
    keys += (
        np.s_[:, 7:1:-2, ::3, -4:],
        np.s_[1, :0],
        np.s_[..., None, 2:99],
        np.s_[np.int64(1), 3:4],
    )
    for key in keys:
        assert np.shape(field[key]) == array[key].shape
        np.testing.assert_array_equal(field[key], array[key])
    np.testing.assert_array_equal(np.asarray(field), array)
    for key in (2, (0, 0, 0, 0, 0), [0, 1], 1.5, True, (..., ...), slice(0, 1, 0)):
        with pytest.raises(IndexError) as caught:
            field[key]
        assert isinstance(caught.value, chunkify.ChunkifyError)


def image_reader(store, **options):
    index = as_view(store).index
    output = Output(Op.SCALE, (Input(0, index.plain_parameters(0), range(1)),), np.dtype("f4"))
    return reader.Reader(index, [output], **options)


@pytest.mark.parametrize(
    ("starts", "chunks"),
    [
        ([(0, 0, 0)], 8),
        ([(8, 4, 12)], 8),
        ([(1, 0, 0)], 12),
        ([(1, 2, 3)], 27),
        ([(-5, 20, 0)], 2),
        ([(0, 0, 0), (0, 0, 4)], 12),
    ],
)
def test_exactly_the_touched_chunks_are_decoded(read_path, starts, chunks):
    reader = image_reader(convert(npy("a.npy", noise(24, 24, 24)), chunks=4, shards=12))
    reader.read([0] * len(starts), starts, [np.empty((len(starts), 1, 8, 8, 8), "f4")])
    assert reader.native == (read_path == "native")
    assert (reader.chunks_decoded, reader.bytes_decoded) == (chunks, chunks * 128)


@pytest.mark.parametrize(
    "windows",
    [
        chunkify.GridWindows(0.5),
        chunkify.CenteredWindows((1, None, None), "shift", (8, None, None)),
    ],
)
def test_windows_in_order_decode_each_chunk_once(windows, monkeypatch):
    array = noise(64, 24, 24)
    readers = []
    close = reader.Reader.close

    def recording_close(self):
        readers.append(self)
        close(self)

    monkeypatch.setattr(reader.Reader, "close", recording_close)
    for batch in chunkify.Loader(convert(npy("a.npy", array), chunks=4), windows, 3, threads=2):
        for image, start in zip(batch["image"], batch["start"], strict=True):
            np.testing.assert_array_equal(image, window(array[None], start, image.shape[1:]))
    assert readers[0].chunks_decoded == 16 * 6 * 6


def test_a_failed_self_test_warns_once_and_reads_the_same(monkeypatch):
    array = noise(20, 20)
    good = self_test.bind()
    monkeypatch.setattr(self_test, "bind", lambda: good._replace(crc32c_value=good.sched_yield))
    self_test._tested_calls.cache_clear()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            store = convert(npy("a.npy", array))
            assert not image_reader(store).native
            np.testing.assert_array_equal(store["a"]["image"][0], array)
    finally:
        self_test._tested_calls.cache_clear()
    assert [
        "portable" in str(w.message) for w in caught if w.category is chunkify.ChunkifyWarning
    ] == [True]


@pytest.mark.parametrize("codec", ["fast", "small"])
def test_without_the_codecs_symbols_only_zstd_is_portable(codec, monkeypatch):
    calls = self_test.bind()
    array = ramp(40, 40) // 7
    hidden = {name: 0 for name in calls._fields if name.startswith(("LZ4", "ZSTD"))}
    monkeypatch.setattr(self_test, "_tested_calls", lambda: calls._replace(**hidden))
    store = convert(npy("a.npy", array), codec=codec)
    assert image_reader(store).native == (codec == "fast")
    np.testing.assert_array_equal(store["a"]["image"][0], array)


@pytest.mark.skipif(sys.platform == "win32", reason="holds no files on Windows")
def test_open_files_and_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(held_files, "MAX_OPEN_FILES", 5)
    monkeypatch.setattr(open_shards, "MAX_TABLE_BYTES", 10_000)
    array = noise(64, 64)
    store = convert(npy("a.npy", array), chunks=8, shards=8)
    gc.collect()  # Earlier tests' files would otherwise be closed during the loop.
    before = psutil.Process().num_fds()
    most = 0
    for batch in chunkify.Loader(store, chunkify.RandomWindows(200), 4, threads=2):
        most = max(most, psutil.Process().num_fds() - before)
        np.testing.assert_array_equal(
            batch["image"][0], window(array[None], batch["start"][0], (8, 8))
        )
    assert 5 <= most <= 5 + 2
    assert psutil.Process().num_fds() == before


def test_a_store_is_a_mapping_that_pickles():
    arrays, patterns = pairs()
    store = convert(**patterns)
    assert list(store) == ["c0", "c1", "c2"]
    assert (store.classes, store.patch, "c9" in store, store.get("c9")) == (
        {0: "0", 1: "1", 2: "2"},
        (8, 8, 8),
        False,
        None,
    )
    view = pickle.loads(pickle.dumps(store.select(["c2", "c0"])))
    assert list(view) == ["c2", "c0"]
    np.testing.assert_array_equal(view["c2"]["label"][0], arrays["c2"][1])
    with pytest.raises(KeyError, match="Did you mean 'c1'"):
        store["C1"]
    with pytest.raises(chunkify.UsageError, match="Did you mean 'label'"):
        store["c1"]["lable"]
    assert "2 of 3 cases" in repr(view)
    assert "12 x 20 x 24 int16" in repr(view["c0"]["image"])
    with pytest.raises(chunkify.StoreError, match="no chunkify store"):
        chunkify.open("images")


def test_statistics_equal_numpys_without_nodata():
    array = (1e6 + np.random.default_rng(0).normal(size=(2, 90, 70))).astype("f4")
    array[0, :30], array[1, 5, 5], array[1, 40:50] = -3.4e38, np.nan, 0
    stats = only(convert(tiff("a.tif", array, nodata=-3.4e38), shards=32))["image"].stats
    for channel, values in enumerate(array):
        kept = values[values > -1].astype(float)
        found = [getattr(stats, name)[channel] for name in ("count", "mean", "std", "min", "max")]
        np.testing.assert_allclose(
            found, [kept.size, kept.mean(), kept.std(), kept.min(), kept.max()], rtol=1e-9
        )


def test_reading_and_help_import_nothing_heavy():
    convert(tiff("a.tif", noise(20, 20)))
    heavy = "print([m for m in ('SimpleITK', 'rasterio', 'dask', 'torch', %s) if m in sys.modules])"
    read = "import sys, chunkify as c; list(c.Loader('s.zarr', c.GridWindows(), normalize='case'));"
    assert python("-c", read + heavy % "'zarr'").stdout == "[]\n"
    assert python("-c", "import sys, chunkify.cli.main;" + heavy % "'numpy'").stdout == "[]\n"


@pytest.mark.skipif(os.name == "nt", reason="Windows finds its cache without HOME")
def test_the_kernel_is_cached_when_no_usual_folder_can_be_written(tmp_path):
    (tmp_path / "blocked").touch()  # Nothing can be made under a file, even by root.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "tmp").mkdir()
    (tmp_path / "kernel.py").write_text(
        "from chunkify.native.jit import jit\n@jit\ndef f(x): return x + "
        "1\nf(1)\nprint(sum(f.entry.stats.cache_hits.values()))\n"
    )
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "blocked"))
    env = {**os.environ, **blocked, "TMPDIR": str(tmp_path / "tmp"), "NUMBA_CACHE_DIR": ""}
    assert [python("kernel.py", env=env).stdout for _ in range(2)] == ["0\n", "1\n"]


FREED_MEMORY = """
import ctypes, chunkify
ctypes.CDLL(None).mallopt(-3, 4096)  # glibc now unmaps larger blocks as soon as they are freed.
store = chunkify.convert("a.npy", "s.zarr", patch=64, chunks=64)
for options in ({}, {"valid": True}):
    list(chunkify.Loader(store, chunkify.RandomWindows(4000, size=8), 4000, **options))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")
def test_the_kernel_touches_no_freed_memory():
    npy("a.npy", noise(200, 200))
    assert python("-c", FREED_MEMORY, check=False).returncode == 0
