import os
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, convert, noise, npy, pairs, tiff, volume

import chunkify
from chunkify import SourceError, UsageError
from chunkify.store.storage.local import LocalStorage
from chunkify.store.write.layout import LayoutRequest, amplification, plan_layout


def constant(path, value):
    return npy(path, np.full((4, 4), value, "i2"))


def corner(store, field="image"):
    return {name: case[field][:, 0, 0].tolist() for name, case in store.items()}


def test_case_is_greedy_and_a_label_is_no_channel():
    for n, name in enumerate(("liver_001_0000", "liver_001_0001", "liver_001_seg")):
        constant(f"d/{name}.npy", n)
    store = convert(image="d/{case}_{channel}.npy", label="d/{case}_seg.npy")
    assert (corner(store), corner(store, "label")) == ({"liver_001": [0, 1]}, {"liver_001": [2]})


def test_channels_order_repeats_and_named_fields():
    for n, name in enumerate(("a/a_b2", "a/a_b10", "a/a_b1", "a/z_b3", "a/deep/a_b4", "a/dem")):
        constant(f"{name}.npy", n)
    assert corner(convert(image="{case}/{case}_{channel}.npy")) == {"a": [2, 0, 1]}
    store = convert(
        output="t.zarr",
        image=["{case}/{case}_{channel}.npy", "height={case}/d*.npy"],
        channels="b10,b1",
    )
    assert (corner(store), corner(store, "height")) == ({"a": [1, 2]}, {"a": [5]})


def test_odd_names_work_and_clutter_is_passed_over():
    names = ["007", "a b [1]", "x.y.z", "Zoe\u0308", "zarr.json", "_chunkify", "sub/x", "X.Y.Z"]
    for n, name in enumerate(names):
        constant(f"in [2]/{name}.{'NPY' if n % 2 else 'npy'}", n)
    for clutter in (".DS_Store", "._007.npy", "007.json", "a.tif.aux.xml"):
        Path("in [2]", clutter).write_bytes(b"\0\5")
    expected = {name.replace("e\u0308", "ë"): [n] for n, name in enumerate(names)}
    assert corner(convert("in [2]")) == expected
    del expected["sub/x"]
    assert corner(convert(image="in [2]/{case}.npy", output="t.zarr")) == expected
    assert corner(convert("in [2]/*", "u.zarr")) == corner(chunkify.open("s.zarr"))


def test_no_name_leads_outside():
    constant("d/a.npy", 1)
    Path("m.csv").write_text("case,path\n../../evil,d/a.npy\n/abs,d/a.npy\n..,d/a.npy\n")
    store = convert(manifest="m.csv", image="path", output="out/s.zarr")
    assert list(store) == ["../../evil", "/abs", ".."]
    assert all(
        Path(path).resolve().is_relative_to(Path("e").resolve())
        for path in chunkify.export(store, "e/{case}.npy")
    )
    assert sorted(os.listdir()) == ["d", "e", "m.csv", "out"]
    assert os.listdir("out") == ["s.zarr"]
    for name in ("../x", "zarr.json", "labels", "x", "case"):
        with pytest.raises(UsageError, match="cannot be called"):
            convert(image={name: "d/a.npy"})


def test_all_problems_are_reported_together_and_can_be_skipped():
    for case in ("good", "lonely", "short", "moved", "broken"):
        for band in "ab"[: 1 if case == "short" else 2]:
            tiff(f"f/{case}/{band}.tif", noise(8, 8))
        if case != "lonely":
            tiff(
                f"l/{case}.tif", noise(8, 8), crs="EPSG:32634" if case == "moved" else "EPSG:32633"
            )
    Path("f/broken/a.tif").write_text("not a tiff")
    patterns = {"image": "f/{case}/{channel}.tif", "label": "l/{case}.tif"}
    with pytest.raises(SourceError, match="4 problems") as caught:
        convert(**patterns)
    for part in (
        "l/lonely.tif is missing",
        "f/short/b.tif",
        "moved.tif is not on the grid",
        "broken/a.tif",
    ):
        assert part in str(caught.value)
    assert not os.path.exists("s.zarr")
    with pytest.warns(chunkify.ChunkifyWarning, match="Left out"):
        assert list(convert(**patterns, skip_bad=True)) == ["good"]
    constant("x/a.npy", 1)
    constant("y/a.npy", 2)
    with pytest.raises(SourceError, match="both the image of case 'a'"):
        convert(["x", "y"], "t.zarr")


@pytest.mark.parametrize("count", [3, 40])
def test_skip_bad_lists_a_file_that_fails_while_it_is_read(count):
    for n in range(count):
        volume(f"d/{n}.nrrd", noise(8, 8, 8, seed=n))
    os.truncate("d/1.nrrd", 700)
    assert cli("convert", "d", "-o", "s.zarr", "--patch", 4).exit_code == 1
    result = cli("convert", "d", "-o", "s.zarr", "--patch", 4, "--skip-bad")
    assert (result.exit_code, "Left out: 1:" in result.stderr) == (0, True)
    assert len(chunkify.open("s.zarr")) == count - 1
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    volume("d/1.nrrd", noise(8, 8, 8, seed=1))
    np.testing.assert_array_equal(convert("d", patch=4)["1"]["image"][0], noise(8, 8, 8, seed=1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_manifest_as_a_spreadsheet_saves_it(encoding):
    constant("t/d/a.npy", 1)
    constant("t/d/b.npy", 2)
    text = "Field season;;;;;\r\n\r\nID;Red Path;NIR;Fold;Age;Code\r\n"
    text += "007;d\\a.npy;d\\b.npy;val é;1,5;01\r\n;;;;;\r\n8; d/b.npy ;d/a.npy;train;;02\r\n"
    Path("t/m.csv").write_bytes(text.encode(encoding))
    store = convert(manifest="t/m.csv", image="red_path,nir", case_column="id")
    assert corner(store) == {"007": [1, 2], "8": [2, 1]}
    assert store["007"].attrs == {"Fold": "val é", "Age": 1.5, "Code": "01"}
    assert list(store.select(Fold="train")) == ["8"]
    with pytest.raises(SourceError, match="Did you mean 'NIR'"):
        convert(manifest="t/m.csv", image="red_path,nri", case_column="id")


def test_attrs_are_added_and_updated_without_converting():
    constant("d/007.npy", 1)
    constant("d/b.npy", 2)
    Path("a.csv").write_text("file,age\n007.npy,40\nb,50\nother,1\n")
    before = convert("d", attrs="a.csv")
    Path("a.csv").write_text("file,age\n007.npy,41\nb,50\n")
    after = convert("d", attrs="a.csv")
    assert (before["007"].attrs, after["007"].attrs) == ({"age": 40}, {"age": 41})
    assert before["007"]["image"].path == after["007"]["image"].path
    Path("a.csv").write_text('file,age\n007,"1,234"\nb,50\n')
    with pytest.raises(SourceError, match="decimal comma or a thousands"):
        convert("d", attrs="a.csv")


def test_a_recipe_is_relative_to_itself_and_flags_override_it():
    constant("r/d/a.npy", 1)
    Path("r/c.toml").write_text(
        '\ufeffoutput = "o.zarr"\npatch = [2, "all"]\ncodec = "small"\n'
        '[image]\nct = "d/{case}.npy"\n',
        "utf-8",
    )
    assert cli("convert", "--config", "r/c.toml", "--patch", "4").exit_code == 0
    assert (chunkify.open("r/o.zarr").patch, chunkify.open("r/o.zarr").fields) == ((4, 4), ("ct",))
    Path("r/c.toml").write_text("pach = 3")
    with pytest.raises(UsageError, match="Did you mean 'patch'"):
        chunkify.convert(config="r/c.toml")


def test_dry_run_forecasts_and_writes_nothing():
    _, patterns = pairs(2, (32, 64, 64))
    result = cli(
        "convert",
        "-o",
        "s.zarr",
        "--patch",
        32,
        "--image",
        patterns["image"],
        "--label",
        patterns["label"],
        "--dry-run",
    )
    assert not os.path.exists("s.zarr")
    for part in ("c0, c1", "chunks", "shards", "bytes decoded per byte wanted"):
        assert part in result.stdout
    expected = float(result.stdout.split("Expected size: ")[1].split()[0]) * 1000
    convert(patch=32, **patterns)
    assert expected == pytest.approx(
        sum(p.stat().st_size for p in Path("s.zarr").rglob("c.*")), rel=0.2
    )


def test_a_store_that_cannot_fit_stops_at_once(monkeypatch):
    monkeypatch.setattr(LocalStorage, "free_space", lambda self: 1000)
    with pytest.raises(chunkify.StoreError, match="1 kB free"):
        convert(npy("a.npy", noise(100, 100)))
    assert not os.path.exists("s.zarr")
    with pytest.raises(UsageError, match="needs about"):
        convert("a.npy", memory="1MB")


@pytest.mark.parametrize(
    "patch", [(64,) * 3, (96,) * 3, (128,) * 3, (48, 192, 192), (1, 256, 256), (97,) * 3]
)
def test_the_planner_divides_the_patch(patch):
    shape = (270, 512, 512)
    fields = ((np.dtype("i2"), 1, False), (np.dtype("u1"), 1, False))
    layout = plan_layout(LayoutRequest(shape, patch, fields, (0, 1, 2), (1, 1, 1)))
    for encoding in layout.encodings:
        assert patch[0] == 97 or not np.remainder(patch, encoding.chunks[1:]).any()
        assert not np.remainder(layout.shard, encoding.chunks[1:]).any()
    assert amplification(layout.encodings[0].chunks[1:], patch, shape) < 3
    assert 20e6 < np.prod(layout.shard) * 3 < 300e6
    assert min(layout.shard[1:]) >= 512
    slow = plan_layout(LayoutRequest(shape, patch, fields, (0, 1, 2), (1, 1, 1), slow=True))
    assert np.prod(slow.encodings[0].chunks) > np.prod(layout.encodings[0].chunks)


def test_small_windows_keep_their_channels_together():
    layout = plan_layout(
        LayoutRequest((10000, 10000), (7, 7), ((np.dtype("f4"), 40, False),), (0, 1), (512, 512))
    )
    assert layout.encodings[0].chunks == (40, 7, 7)
    assert layout.shard[1] * 512 * 160 <= 270e6


def test_a_case_is_never_stored_under_two_names():
    npy("i/a.npy", noise(8, 8))
    npy("j/a.npy", noise(8, 8))
    Path("m.csv").write_text("path\ni/a.npy\n")
    assert list(convert(manifest="m.csv", image="path")) == ["a"]
    Path("m.csv").write_text("path\ni/a.npy\nj/a.npy\n")
    assert list(convert(manifest="m.csv", image="path")) == ["a", "j"]
    Path("m.csv").write_text("case,path\nx,i/a.npy\nj,j/a.npy\n")
    with pytest.raises(UsageError, match=r"as the case 'a'.*prune=True"):
        convert(manifest="m.csv", image="path")
    assert list(convert(manifest="m.csv", image="path", prune=True)) == ["j", "x"]


def test_attrs_under_a_title_find_cases_in_subfolders():
    npy("d/cat/a.npy", noise(8, 8))
    npy("d/dog/b.npy", noise(8, 8))
    rows = "Pets, 2026;;", "file;age;kg", "a.npy;1;2,5", "cat/b.npy;9;9", "d\\dog\\b.npy;3;4,5"
    Path("t.csv").write_text("\n".join(rows))
    attrs = [case.attrs for case in convert("d", attrs="t.csv").values()]
    assert attrs == [{"age": 1, "kg": 2.5}, {"age": 3, "kg": 4.5}]


def test_a_whole_axis_of_several_lengths_is_pointed_out():
    npy("d/a.npy", noise(8, 8))
    npy("d/b.npy", noise(8, 9))
    with pytest.warns(chunkify.ChunkifyWarning, match="4 x 8 in one case and 4 x 9 in another"):
        convert("d", patch="4,all")
    assert "differ in length" in cli("info", "s.zarr").stdout


def test_a_case_with_neither_a_chosen_channel_nor_a_label_is_named():
    for name in ("images/x_a", "images/x_b", "images/y_b", "labels/x"):
        constant(f"{name}.npy", 1)
    with pytest.raises(SourceError, match="Case 'y' lacks"):
        convert(image="images/{case}_{channel}.npy", label="labels/{case}.npy", channels="a")
