"""Ordinary mistakes around an update. None may lose a case, or store other voxels."""

import json
import os
import shutil
from pathlib import Path

import dicoms
import fsspec
import numpy as np
import pytest
import zarr
from helpers import cli, convert, files_of, noise, npy, pairs, python, tiff

import chunkify
from chunkify import SourceError, StoreError, UsageError
from chunkify.conversion import run
from chunkify.conversion.align import assembly
from chunkify.store.format import metadata
from chunkify.store.storage.local import LocalStorage


def save(path, value, dtype="u1"):
    return npy(path, np.full((8, 8), value, dtype))


def corners(store="s.zarr"):
    return {name: case["image"][0, 0, 0] for name, case in chunkify.open(store).items()}


def test_an_unclosed_quote_prunes_nothing():
    rows = [f"c{n},{save(f'c{n}.npy', n)},fine" for n in range(5)]
    Path("m.csv").write_text("\n".join(["case,path,note", *rows]))
    convert(manifest="m.csv", image="path")
    Path("m.csv").write_text(Path("m.csv").read_text().replace("c1.npy,", 'c1.npy,"'))
    with pytest.raises(SourceError, match=r"m\.csv, line 3: a quote"):
        convert(manifest="m.csv", image="path", prune=True)
    assert len(corners()) == 5


@pytest.mark.parametrize(
    ("advice", "expected"),
    [("south", {"001": 2}), (".", {"001": 1, "south/001": 2})],
    ids=["replace", "keep both"],
)
def test_another_folder_with_the_same_names_is_refused(advice, expected):
    save("north/001.npy", 1)
    save("south/001.npy", 2)
    convert("north")
    with pytest.raises(UsageError, match=r"north/001\.npy, and this run has .*south.*prune=True"):
        convert("south")
    assert corners() == {"001": 1}
    convert(advice, prune=True)
    assert corners() == expected


def test_a_copy_or_a_move_of_the_sources_is_no_other_folder():
    save("a/001.npy", 1)
    shutil.copytree("a", "b")
    convert("a")
    convert("b")
    shutil.rmtree("b")
    save("c/001.npy", 3)
    convert("c")
    assert corners() == {"001": 3}


def test_equal_headers_do_not_hide_other_data_files():
    header = "NRRD0004\ntype: uchar\ndimension: 1\nsizes: 4\nencoding: raw\ndata file: x.raw\n"
    for folder in ("north", "south"):
        os.mkdir(folder)
        Path(folder, "x.nhdr").write_text(header)
        Path(folder, "x.raw").write_text(folder[:4])
    convert("north")
    with pytest.raises(UsageError, match=r"north/x\.raw"):
        convert("south")


def test_a_changed_case_keeps_its_attrs():
    save("in/a.npy", 1)
    Path("a.csv").write_text("case,grade\na,3\n")
    convert("in", attrs="a.csv")
    save("in/a.npy", 2, "i2")
    assert (convert("in")["a"].attrs, corners()) == ({"grade": 3}, {"a": 2})


def test_attrs_stay_with_the_files_and_not_with_the_name():
    save("north/a.npy", 1)
    save("south/a.npy", 2)
    Path("a.csv").write_text("case,grade\na,3\n")
    for output in ("both.zarr", "other.zarr"):
        convert("north", output, attrs="a.csv")
    both = convert(image="{case}/a.npy", output="both.zarr", prune=True)
    assert {name: case.attrs for name, case in both.items()} == {
        "a": {"grade": 3},
        "south": {},
    }
    replaced = cli("convert", "south", "-o", "other.zarr", "--patch", 8, "--prune")
    assert "'a' is now another case" in replaced.output
    assert chunkify.open("other.zarr")["a"].attrs == {}


def test_a_lost_mask_does_not_let_the_image_be_replaced():
    for value, folder in enumerate(("north", "south")):
        save(f"{folder}/i/a.npy", value)
        save(f"{folder}/m/a.npy", 1)
    convert(image="north/i/{case}.npy", label="north/m/{case}.npy")
    os.remove("north/m/a.npy")
    with pytest.raises(UsageError, match=r"north/i/a\.npy"):
        convert(image="south/i/{case}.npy", label="south/m/{case}.npy")


def test_a_failed_overwrite_leaves_the_old_store(monkeypatch):
    convert(save("a.npy", 7))
    with pytest.raises(SourceError):
        convert(image="a.npy", label=save("mask.npy", 0.5, "f4"), overwrite=True)
    assert corners() == {"a": 7}
    os.remove("s.zarr/zarr.json")
    convert("a.npy", repair=True)
    before = files_of("s.zarr")
    monkeypatch.setattr(LocalStorage, "free_space", lambda self: 1000)
    with pytest.raises(StoreError, match=r"must hold both\. Nothing was deleted"):
        convert(npy("b.npy", noise(100, 100)), overwrite=True)
    assert (files_of("s.zarr"), corners()) == (before, {"a": 7})


@pytest.mark.parametrize("moment", ["after its header", "before its voxels"])
@pytest.mark.parametrize("dtype", ["f4", "u2"], ids=["other size", "same size and time"])
def test_a_source_replaced_during_a_run_is_not_stored(moment, dtype, monkeypatch):
    save("in/a.npy", 1)
    save("in/z.npy", -7, "i2")
    save("new.npy", 40_000, dtype)
    os.utime("in/z.npy", (1, 1))
    os.utime("new.npy", (1, 1))
    module, name = (assembly.Assembler, "plan") if "header" in moment else (run, "execute")
    real = getattr(module, name)

    def replacing(*arguments):
        if os.path.exists("new.npy"):
            os.replace("new.npy", "in/z.npy")
        return real(*arguments)

    monkeypatch.setattr(module, name, replacing)
    with pytest.raises(SourceError, match=r"z\.npy was changed or removed during this run"):
        convert("in")
    convert("in")
    assert corners() == {"a": 1, "z": 40_000}


@pytest.mark.parametrize("count", [2, 33], ids=["alone", "stacked"])
def test_repair_mends_sources_that_changed_at_the_same_size_and_time(count):
    for n in range(count):
        os.utime(save(f"in/{n}.npy", n), (1, 1))
    old = convert("in")
    os.rename("in/0.npy", "t")
    os.rename("in/1.npy", "in/0.npy")
    os.rename("t", "in/1.npy")
    assert "--repair" in cli("verify", "s.zarr", "--sources").stderr
    new = convert("in", repair=True)
    assert [store["0"]["image"][0, 0, 0] for store in (old, new)] == [0, 1]
    assert cli("verify", "s.zarr", "--sources").exit_code == 0


@pytest.mark.parametrize("move", [shutil.copy2, shutil.copyfile], ids=["same times", "new times"])
def test_sources_that_moved_with_the_store_are_found(move):
    save("old/data/a.npy", 1)
    save("elsewhere/a.npy", 2)
    convert(image="old/data/a.npy", label="elsewhere/a.npy", output="old/stores/s.zarr")
    shutil.copytree("old", "far/new", copy_function=move)
    shutil.rmtree("old")
    assert cli("verify", "far/new/stores/s.zarr", "--sources").exit_code == 0
    with pytest.raises(UsageError, match="is a source of this store"):
        chunkify.export("far/new/stores/s.zarr", "far/new/data/a.npy", overwrite=True)
    save("far/new/data/a.npy", 9)
    assert "differs from" in cli("verify", "far/new/stores/s.zarr", "--sources").stdout


def test_a_like_file_may_move_with_the_store():
    convert(tiff("p/a.tif", noise(9, 9)), "p/s.zarr", like=tiff("p/grid.tif", noise(8, 8)))
    os.rename("p", "q")
    assert convert("q/a.tif", "q/s.zarr", like="q/grid.tif")["a"].shape == (8, 8)


def test_the_users_own_attributes_are_no_damage_and_are_kept():
    patterns = pairs(1)[1]
    case = convert(**patterns)["c0"]
    places = ["s.zarr", "s.zarr/cases", Path(case["image"].path).parent]
    places += [case[field].path for field in case.fields]
    for place in places:
        zarr.open(place, mode="r+").attrs["note"] = "checked"
    assert cli("verify", "s.zarr").exit_code == 0
    os.remove(Path(case["label"].path).parent / "zarr.json")
    convert(**patterns, repair=True)
    assert [zarr.open(place, mode="r").attrs["note"] for place in places] == ["checked"] * 5


def test_metadata_that_a_later_release_adds_condemns_no_store(monkeypatch):
    convert(tiff("a.tif", noise(9, 9)))
    real = metadata._georeferencing
    monkeypatch.setattr(metadata, "_georeferencing", lambda grid: real(grid) | {"new": 1})
    assert cli("verify", "s.zarr").exit_code == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [('"int16"', '"uint16"'), ('"little"', '"big"'), ('"."', '"/"'), ("500000.0", "500010.0")],
)
def test_metadata_that_misleads_other_readers_is_damage(old, new):
    path = Path(convert(tiff("a.tif", noise(9, 9)))["a"]["image"].path, "zarr.json")
    path.write_text(path.read_text().replace(old, new, 1))
    assert cli("verify", "s.zarr").exit_code == 1


def test_verify_notices_if_we_ourselves_describe_an_array_wrongly(monkeypatch):
    monkeypatch.setattr(metadata, "_BYTES", {"name": "bytes", "configuration": {"endian": "big"}})
    convert(npy("a.npy", noise(9, 9)))
    assert "zarr-python" in cli("verify", "s.zarr").stdout


def test_a_setting_that_an_old_store_lacks_is_its_default():
    convert(save("a.npy", 1), part="1/1")
    pending = json.loads(Path("s.zarr/_chunkify/pending.json").read_text())
    del pending["spec"]["grid"]["crop"]
    Path("s.zarr/_chunkify/pending.json").write_text(json.dumps(pending))
    with pytest.raises(UsageError, match="crop= was not given and is 2:4,:"):
        convert("a.npy", crop="2:4,:")
    assert list(convert("a.npy")) == ["a"]


@pytest.mark.parametrize("name", ["v[1]", "v*", "v?"])
def test_a_remote_path_is_no_glob(name, tmp_path):
    folder = f"memory://{tmp_path.name}"
    files = fsspec.filesystem("memory")
    convert(save("a.npy", 7), f"{folder}/v1.zarr")
    before = files.find(f"{folder}/v1.zarr")
    for overwrite in (False, True):
        convert("a.npy", f"{folder}/{name}.zarr", overwrite=overwrite)
    assert files.find(f"{folder}/v1.zarr") == before
    assert len(files.find(f"{folder}/{name}.zarr")) == len(before)
    assert cli("verify", f"{folder}/{name}.zarr").exit_code == 0


def test_every_image_can_be_given_its_channels():
    for date in ("before", "after"):
        for value, band in enumerate(("B02", "B03", "B04")):
            save(f"{date}/{band}.npy", value)
    images = {date: f"{date}/{{channel}}.npy" for date in ("before", "after")}
    with pytest.raises(SourceError, match="channels='after:B04,B02'"):
        convert(image=images, channels="B04,B02")
    flags = [word for item in images.items() for word in ("--image", "=".join(item))]
    flags += ["--channels", "after:B04,B02", "--channels", "B04,B02", "--overwrite"]
    assert cli("convert", "-o", "s.zarr", "--patch", 8, *flags).exit_code == 0
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    by_field = convert(image=images, channels={"before": "B04,B02", "after": ["B04", "B02"]})
    for store in (by_field, convert(image=images, output="t.zarr", like="s.zarr")):
        assert [store["before"][date][:, 0, 0].tolist() for date in images] == [[2, 0]] * 2


NO_DESCRIPTORS = """
import contextlib, os, resource, chunkify
store = chunkify.open("s.zarr")
store["c0"]["image"][...]
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
with contextlib.suppress(OSError):
    while True:
        os.dup(0)
for action in (lambda: store["c0"]["image"][...], lambda: store["c1"]["image"][...],
               lambda: chunkify.open("s.zarr")):
    try:
        action()
    except chunkify.StoreError as error:
        print(type(error).__name__, "ulimit -n" in str(error))
"""


def test_running_out_of_descriptors_is_no_damage(read_path):
    convert(**pairs(2)[1])
    assert python("-c", NO_DESCRIPTORS).stdout == "StoreError True\n" * 3


def damage(folder):
    for path in Path(folder).iterdir():
        path.write_bytes(bytes(300))


def test_prune_keeps_the_cases_of_a_skipped_file_that_holds_several():
    for name in "abc":
        npy(f"in/{name}.npy", noise(2, 8, 8))
    convert("in", case_axis=0)
    Path("in/b.npy").write_bytes(b"")
    os.remove("in/c.npy")
    with pytest.warns(chunkify.ChunkifyWarning, match="Left out"):
        store = convert("in", case_axis=0, prune=True, skip_bad=True)
    assert list(store) == ["a/0", "a/1", "b/0", "b/1"]


def test_prune_keeps_a_renamed_case_whose_conversion_fails():
    save("a.npy", 1)
    save("b.npy", 2)
    save("label.npy", 1, "f4")
    save("bad.npy", 0.5, "f4")
    Path("m.csv").write_text("case,image,label\na,a.npy,label.npy\nb,b.npy,label.npy")
    convert(manifest="m.csv", image="image", label="label")
    Path("m.csv").write_text("case,image,label\na,a.npy,label.npy\nnew,b.npy,bad.npy")
    with pytest.warns(chunkify.ChunkifyWarning, match="Left out"):
        convert(manifest="m.csv", image="image", label="label", prune=True, skip_bad=True)
    assert corners() == {"a": 1, "b": 2}


def test_prune_keeps_a_dicom_folder_whose_files_are_no_longer_recognised():
    for name in "ab":
        dicoms.series(f"in/{name}", noise(3, 8, 8), range(3))
    for path in Path("in/b").iterdir():
        path.rename(path.with_suffix(""))
    convert("in")
    damage("in/b")
    assert list(convert("in", prune=True)) == ["a", "b"]


def test_an_update_notices_a_change_in_any_series_of_a_folder():
    def write(number, value):
        tags = {"SeriesInstanceUID": f"1.2.{number}", "SeriesNumber": number}
        dicoms.series("new", np.full((3, 8, 8), value, "i2"), range(3), **tags)
        for path in Path("new").iterdir():
            path.replace(f"in/{number}_{path.name}")

    os.mkdir("in")
    write(1, 10)
    write(2, 20)
    convert("in")
    write(2, 30)
    assert convert("in")["in/2"]["image"][0, 0, 0, 0] == 30


@pytest.mark.parametrize("lost", [["zarr.json"], ["zarr.json", "_chunkify/index"]])
def test_a_lost_root_after_a_failed_overwrite_deletes_nothing(lost):
    save("in/a.npy", 1)
    save("in/b.npy", 2)
    convert("in")
    with pytest.raises(SourceError):
        convert(image="in/a.npy", label=save("bad.npy", 0.5, "f4"), overwrite=True)
    os.remove("in/b.npy")
    for key in lost:
        LocalStorage("s.zarr").delete(key)
    before = files_of("s.zarr/cases")
    with pytest.raises(chunkify.ChunkifyError):
        convert("in")
    assert files_of("s.zarr/cases") == before
    if lost == ["zarr.json"]:
        convert("in", repair=True)
        assert corners() == {"a": 1, "b": 2}


@pytest.mark.parametrize("option", [None, "prune", "overwrite"])
@pytest.mark.parametrize("folder", ["cases/notes.2024013112000000", "stacks/2024013112000000"])
def test_a_users_files_in_a_store_stay_whatever_their_names(folder, option):
    convert(save("a.npy", 1))
    [unit] = Path("s.zarr/cases").glob("a.*")
    for place in (f"s.zarr/{folder}", unit / "mine"):
        zarr.create_array(place, data=noise(4, 4))
    save("a.npy", 2)
    convert("a.npy", **({option: True} if option else {}))
    for place in (f"s.zarr/{folder}", unit / "mine"):
        np.testing.assert_array_equal(zarr.open_array(place)[...], noise(4, 4))
    assert (unit / "image").exists() == (option is None)
