"""Reruns, interruptions and locks."""

import errno
import itertools
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, convert, files_of, noise, npy, pairs, shards_of, tiff, volume, whole_batch

import chunkify
from chunkify import StoreError, UsageError
from chunkify.conversion import run
from chunkify.store.storage import lock
from chunkify.store.storage.local import LocalStorage
from chunkify.store.write.shard_writer import ShardWriter

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="forks, signals or syncs a folder")


def inodes(folder="s.zarr"):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in Path(folder).rglob("*")
        if path.is_file() and path.name != "lock"  # Some versions of filelock touch it.
    }


def finished_shards():
    return {path: mark for path, mark in inodes().items() if path.name.startswith("c.")}


def values(store):
    return {
        name: [case[field][...].tobytes() for field in case.fields] for name, case in store.items()
    }


def interrupted(step, how, options):
    """Convert in a child that dies, or finds the disk full, at one write, rename or sync."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def faulty(real):
            def call(*arguments, **options):
                if next(steps) == step:
                    if how == "kill":
                        os.kill(os.getpid(), signal.SIGKILL)
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*arguments, **options)

            return call

        os.fsync = faulty(os.fsync)
        os.replace = faulty(os.replace)
        os.unlink = faulty(os.unlink)
        ShardWriter._append = faulty(ShardWriter._append)
        status = 3
        try:
            convert(workers=1, **options)
            status = 0 if next(steps) <= step else 1
        except StoreError as error:
            status = 1 if "No space left" in str(error) else 3
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1, -signal.SIGKILL)
    return status != 0


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("how", "run"),
    [("kill", "first"), ("full", "first"), ("kill", "update"), ("kill", "overwrite")],
)
def test_a_fault_at_any_step_is_mended_by_the_same_command(how, run):
    options = {
        **pairs(1, (8, 10, 10))[1],
        "shards": (4, 12, 12),
        "chunks": 4,
        "overwrite": run == "overwrite",
    }
    before = None
    if run != "first":
        before = values(convert(**options))
        shutil.copytree("s.zarr", "start")
        volume("images/c0.nrrd", noise(8, 10, 10, seed=9))
    after = values(convert(**options))
    clean = files_of("s.zarr")
    for step in itertools.count():
        shutil.rmtree("s.zarr")
        if before:
            shutil.copytree("start", "s.zarr")
        if not interrupted(step, how, options):
            break
        try:
            found = values(chunkify.open("s.zarr"))
        except StoreError:
            found = None
        assert found in (before, after)
        if run == "overwrite" and found == after:
            continue  # It was done, so the same command would start anew once more.
        done = {
            path: mark
            for path, mark in finished_shards().items()
            if str(path.relative_to("s.zarr")) in clean
        }
        convert(**options)
        assert files_of("s.zarr") == clean, step
        assert done.items() <= finished_shards().items()
    assert step > 40


@posix_only
def test_every_file_is_synced_before_the_root_names_it(monkeypatch):
    synced = set()
    unsynced = set()
    fsync = os.fsync
    replace = os.replace

    def record_sync(file):
        synced.add(os.fstat(file).st_ino)
        unsynced.discard(os.fstat(file).st_ino)
        fsync(file)

    def record_rename(source, target):
        assert os.stat(source).st_ino in synced
        assert target != Path("s.zarr/zarr.json").absolute() or not unsynced
        replace(source, target)
        unsynced.add(target.parent.stat().st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    monkeypatch.setattr(os, "replace", record_rename)
    convert(**pairs()[1], workers=1)
    assert {mark[0] for path, mark in inodes().items() if path.name != "lock"} <= synced


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_a_signal_leaves_a_store_that_says_how_to_finish_it(name):
    array = noise(1500, 64)
    stop = signal.Signals[name]
    npy("it's a.npy", array)
    command = [
        sys.executable,
        "-m",
        "chunkify",
        "convert",
        "it's a.npy",
        "-o",
        "s.zarr",
        "--patch",
        "1,all",
        "--shards",
        "1,all",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not any(Path("s.zarr/cases").glob("*/image/c.*")):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    with pytest.raises(StoreError, match="unfinished") as caught:
        chunkify.open("s.zarr")
    assert cli(*shlex.split(str(caught.value).splitlines()[-1])[1:]).exit_code == 0
    np.testing.assert_array_equal(chunkify.open("s.zarr")["it's a"]["image"][0], array)
    assert sorted(os.listdir("s.zarr/_chunkify")) == ["index", "lock", "samples", "zarr.json"]


def test_a_rerun_converts_only_what_changed_and_readers_keep_their_revision():
    for name in "abc":
        tiff(f"d/{name}.tif", noise(9, 9, seed=ord(name)))
    first = convert("d")
    marks = inodes()
    old = values(first)
    pickled = pickle.dumps(first)
    convert("d")
    assert inodes() == marks
    tiff("d/a.tif", noise(9, 9, seed=1))
    tiff("d/e.tif", noise(9, 9))
    os.remove("d/c.tif")
    second = convert("d")
    assert list(second) == ["a", "b", "c", "e"]
    assert [values(second)[name] == old[name] for name in "abc"] == [False, True, True]
    assert second["b"]["image"].path == first["b"]["image"].path
    assert values(first) == values(pickle.loads(pickled)) == old
    Path("d/b.tif.aux.xml").write_text(
        '<PAMDataset><PAMRasterBand band="1">'
        "<NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>"
    )
    assert convert("d")["b"]["image"].nodata == (7,)
    assert list(convert("d", prune=True)) == ["a", "b", "e"]
    assert (len(shards_of()), len(os.listdir("s.zarr/_chunkify/index"))) == (3, 1)
    with pytest.raises(chunkify.DamagedStoreError):
        values(first)
    with pytest.raises(UsageError, match="patch= was 8 and is 4"):
        convert("d", patch=4)


def test_moving_the_store_with_its_sources_converts_nothing():
    convert(npy("p/a.npy", noise(9, 9)), "p/s.zarr")
    os.rename("p", "q")
    convert("q/a.npy", "q/s.zarr")
    assert (len(shards_of("q")), cli("verify", "q/s.zarr", "--sources").exit_code) == (1, 0)


@pytest.mark.skipif("CHUNKIFY_OTHER_DRIVE" not in os.environ, reason="needs Windows' drives")
def test_sources_on_another_drive():
    folder = Path(os.environ["CHUNKIFY_OTHER_DRIVE"])
    assert folder.drive != Path.cwd().drive
    image = noise(9, 9)
    label = noise(9, 9, dtype="u1", high=3)
    tiff(folder / "a_image.tif", image)
    tiff(folder / "a_label.tif", label)
    patterns = {role: str(folder / f"{{case}}_{role}.tif") for role in ("image", "label")}
    case = convert(**patterns)["a"]
    marks = inodes()
    np.testing.assert_array_equal([case["image"][0], case["label"][0]], [image, label])
    convert(**patterns)
    assert (inodes(), cli("verify", "s.zarr", "--sources").exit_code) == (marks, 0)
    chunkify.export("s.zarr", folder / "out.tif", overwrite=True)
    assert cli("convert", folder / "out.tif", "-o", "t.zarr", "--patch", 4).exit_code == 0


def test_a_killed_run_holds_no_lock():
    convert(npy("a.npy", noise(9, 9)))
    holding = (
        "from chunkify.store.storage import local, lock\n"
        "with lock.exclusive(local.LocalStorage('s.zarr')):\n"
        "    print(flush=True)\n"
        "    input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", holding], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(StoreError, match="Another run"):
            convert("a.npy", overwrite=True)
        holder.kill()
    assert list(convert("a.npy", overwrite=True)) == ["a"]


def test_overwrite_removes_only_a_store_and_never_a_source():
    npy("d/a.npy", noise(9, 9))
    for output in ("d", "d/a.npy", "."):
        with pytest.raises(UsageError, match="not a chunkify store"):
            convert("d", output, overwrite=True)
    old = convert("d")
    npy("s.zarr/mine.npy", noise(9, 9))
    with pytest.raises(UsageError, match="inside the store"):
        convert("s.zarr/mine.npy", overwrite=True)
    assert convert("d", overwrite=True, patch=4).patch == (4, 4)
    assert (len(shards_of()), os.path.exists("s.zarr/mine.npy"), os.path.exists("d/a.npy")) == (
        1,
        True,
        True,
    )
    with pytest.raises(chunkify.DamagedStoreError):
        values(old)


@pytest.mark.parametrize("file_locks", [True, False])
def test_a_second_whole_run_is_refused(file_locks, monkeypatch):
    convert(npy("a.npy", noise(9, 9)))
    if not file_locks:
        monkeypatch.setattr(lock, "_lock_file", lambda storage, stack: False)
    with lock.exclusive(LocalStorage("s.zarr")), pytest.raises(StoreError, match="Another run"):
        convert("a.npy", overwrite=True)
    Path("s.zarr/_chunkify/lease").write_text('["elsewhere", 1, 0]')  # Long expired.
    assert list(convert("a.npy")) == ["a"]


def test_a_lease_that_is_still_being_written_is_respected(monkeypatch):
    convert(npy("a.npy", noise(9, 9)))
    lease = Path("s.zarr/_chunkify/lease")
    lease.touch()
    monkeypatch.setattr(lock, "_lock_file", lambda storage, stack: False)
    monkeypatch.setattr(time, "sleep", lambda _: lease.write_text(f'["far", 1, {time.time()}]'))
    with pytest.raises(StoreError, match="Another run"):
        convert("a.npy", overwrite=True)


def test_a_tables_case_that_loses_an_optional_file_is_converted_again():
    for number, name in enumerate(("a", "b", "a_seg", "b_seg")):
        npy(f"{name}.npy", noise(8, 8, dtype="u1", seed=number, high=3))
    options = {"manifest": "cases.csv", "image": "scan", "label": "seg", "optional": "label"}
    for label_of_b in ("b_seg.npy", ""):
        Path("cases.csv").write_text(f"case,scan,seg\na,a.npy,a_seg.npy\nb,b.npy,{label_of_b}\n")
        store = convert(**options)
    assert whole_batch(store)["present"].tolist() == [[True, True], [True, False]]


def test_many_small_cases_are_stacked_and_more_can_be_added():
    import rasterio
    import xarray

    def add(numbers):
        for n in numbers:
            transform = rasterio.Affine(10, 0, 100 * n, 0, -10, 0)
            tiff(f"i/{n}.tif", noise(2, 8, 8, seed=n), transform)
            tiff(f"l/{n}.tif", noise(8, 8, dtype="u1", high=3, seed=n), transform)
        return convert(image="i/{case}.tif", label="l/{case}.tif")

    add(range(40))
    store = add([3, *range(40, 80)])
    assert (len(store), len(shards_of()), len(files_of("s.zarr")) < 25) == (80, 2, True)
    for n in (0, 3, 39, 79):
        case = store[str(n)]
        image = noise(2, 8, 8, seed=n)
        np.testing.assert_array_equal(case["image"][...], image)
        np.testing.assert_allclose(case["image"].stats.mean, image.mean(axis=(1, 2)))
        assert case.transform.c == 100 * n
        stack = xarray.open_zarr(Path(case["image"].path).parent, consolidated=False, chunks=None)
        np.testing.assert_array_equal(stack["image"][case["image"].stack_index], image)
    assert len(pickle.dumps(store)) < 500
    assert len(shards_of(convert(image="i/{case}.tif", output="t.zarr", stack="never").path)) == 80


@pytest.mark.parametrize("recorded", [r"Q:\work\data\a.npy", "/nowhere/work/data/a.npy"])
def test_a_store_from_another_system_finds_the_sources_that_came_with_it(recorded, monkeypatch):
    records = run._Job._records

    def as_recorded(job, written):
        return [run.with_paths(record, lambda _: recorded) for record in records(job, written)]

    monkeypatch.setattr(run._Job, "_records", as_recorded)
    convert(npy("data/a.npy", noise(8, 8)))
    assert cli("verify", "s.zarr", "--sources").exit_code == 0
    npy("data/a.npy", noise(8, 8, seed=1))
    assert "differs from" in cli("verify", "s.zarr", "--sources").stdout


def test_a_changed_option_that_takes_any_word_is_reported_in_plain_words():
    convert(npy("a.npy", noise(8, 8)), categorical="image")
    with pytest.raises(UsageError, match="categorical= was image and is not given"):
        convert("a.npy")
