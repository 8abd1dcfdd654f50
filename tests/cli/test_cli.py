import inspect
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, convert, noise, npy, pairs, python, tiff, volume
from PIL import Image

import chunkify
from chunkify.cli.main import main
from chunkify.conversion.options.declarations import ACCEPTABLE


def public_surface(module):
    """One line for each public name, with the names and defaults of its arguments."""

    def line(name, item):
        if not callable(item) or (inspect.isclass(item) and issubclass(item, BaseException)):
            return name
        plain = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
        return f"{name}{inspect.Signature(plain)}"

    for name in module.__all__:
        item = getattr(module, name)
        full = f"{module.__name__}.{name}"
        yield full if name in ("Store", "Case", "Field", "Setup") else line(full, item)
        for member in vars(item) if inspect.isclass(item) else ():
            if not member.startswith("_"):
                yield line(f"{full}.{member}", getattr(item, member))


def surface():
    import chunkify.nnunet
    import chunkify.torch

    flags = [
        f"chunkify {name} {' '.join(p.opts)}"
        for name, command in main.commands.items()
        for p in command.params
    ]
    modules = chunkify, chunkify.augment, chunkify.torch, chunkify.nnunet
    return [*(line for module in modules for line in public_surface(module)), *flags]


def test_the_public_names_and_flags_are_pinned():
    """Lines may be added to the file. Changing or removing one breaks users' programs."""
    pytest.importorskip("nnunetv2")
    assert sorted(surface()) == sorted((ROOT / "tests/public.txt").read_text().splitlines())


def test_python_and_the_command_take_the_same_documented_options():
    names = {parameter.name for parameter in main.commands["convert"].params} - {"verbose"}
    assert names == set(inspect.signature(chunkify.convert).parameters)
    pages = [ROOT / "docs/commands.md", *ROOT.glob("docs/reference/*.md")]
    reference = "".join(page.read_text() for page in pages)
    flags = [p.opts[-1] for p in main.commands["convert"].params if p.opts[-1].startswith("--")]
    assert [flag for flag in flags if flag not in reference] == []


def test_the_page_of_errors_has_every_kind_that_can_be_accepted():
    page = (ROOT / "docs/reference/errors.md").read_text()
    kinds = re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)
    assert kinds == sorted(ACCEPTABLE)


@pytest.mark.parametrize("command", main.commands)
def test_help_has_a_worked_example(command):
    assert f"chunkify {command} " in cli(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("convrt", 2, "Did you mean 'convert'"),
        ("convert images -o t.zarr --pach 8", 2, "--patch"),
        ("convert images -o t.zarr", 2, "--patch"),
        ("convert images -o t.zarr --patch 0", 2, "positive whole numbers"),
        ("convert images -o t.zarr --patch 8,8", 2, "1,256,256"),
        ("convert images -o t.zarr --patch 8 --codec smal", 2, "Did you mean 'small'"),
        ("convert images -o t.zarr --patch 8 --crs nonsense", 2, "--crs cannot be"),
        ("convert images -o t.zarr --patch 8 --part 0/2", 2, "from 1 to N"),
        ("convert -o t.zarr --patch 8 --image images/{cas}.nrrd", 2, "Did you mean 'case'"),
        ("convert -o t.zarr --patch 8 --image images/{case}.nii", 1, "holds c0.nrrd, c1.nrrd"),
        ("convert -o t.zarr --patch 8 --image images/c0.nrrd images/c1.nrrd", 2, "shell expanded"),
        (
            "convert -o t.zarr --patch 8 --label masks/c0_seg.nrrd masks/a masks/b",
            2,
            "shell expanded",
        ),
        ("convert images -o t.zarr --like gone.zarr", 2, "gone.zarr is no store"),
        ("convert recipe.toml", 2, "--config"),
        ("convert list.csv -o t.zarr --patch 8", 2, "--manifest"),
        ("convert -o t.zarr --patch 8 8 8 --image images/{case}.nrrd", 2, "commas"),
        ("convert -o t.zarr --patch 8 --image images", 1, "'images/{case}."),
        ("export s.zarr c1 -o {name}.npy", 2, "only {case}"),
        ("convert --config none.toml", 1, "none.toml"),
        ("export s.zarr c11 -o a.npy", 2, "Did you mean 'c1'"),
        ("export s.zarr -o a.npy", 2, "{case}"),
        ("preview s.zarr --label lable", 2, "Did you mean 'label'"),
        ("info images", 1, "no chunkify store"),
    ],
)
def test_mistakes_get_a_status_and_a_way_forward(arguments, status, message):
    convert(**pairs(2)[1])
    result = cli(*arguments.split())
    assert (result.exit_code, result.stdout, message in result.stderr) == (status, "", True), (
        result.stderr
    )


def test_convert_ends_with_python_that_loads_the_result():
    pairs()
    result = cli("convert", "images", "-o", "it's.zarr", "--patch", 8)
    summary, _, code = result.stdout.partition("\n\n")
    assert ("3 cases (3 converted)" in summary, "Converting: 100%" in result.stderr) == (True, True)
    exec(inspect.cleandoc("\n" + code), scope := {})
    assert scope["batch"]["image"].shape == (4, 1, 8, 8, 8)
    assert cli("-q", "convert", "images", "-o", "q.zarr", "--patch", 8).output == ""
    assert (
        "Writing 1 shards"
        in python("-m", "chunkify", "convert", "images", "-o", "v.zarr", "--patch", 8, "-v").stderr
    )


def test_version_completion_and_colour():
    assert python("-m", "chunkify", "--version").stdout == f"chunkify {chunkify.__version__}\n"
    completion = {
        "_CHUNKIFY_COMPLETE": "bash_complete",
        "COMP_WORDS": "chunkify convert --pat",
        "COMP_CWORD": "2",
    }
    assert python("-m", "chunkify", env=os.environ | completion).stdout == "plain,--patch\n"
    for no_colour in ("", "1"):
        ours, terminal = pty.openpty()
        subprocess.run(
            [sys.executable, "-m", "chunkify", "info", "none"],
            stderr=terminal,
            env=os.environ | {"NO_COLOR": no_colour},
        )
        assert (b"\x1b[" in os.read(ours, 1000)) == (not no_colour)
        os.close(ours)
        os.close(terminal)


@pytest.mark.filterwarnings("ignore::chunkify.ChunkifyWarning")
def test_info_points_out_what_will_hurt_and_stays_short():
    arrays, patterns = pairs(40)
    volume("images/odd.nrrd", np.ones((3, 9, 9), "i2"), spacing=(5, 5, 5))
    volume("masks/odd_seg.nrrd", np.zeros((3, 9, 9), "u1"), spacing=(5, 5, 5))
    convert(**patterns)
    text = cli("info", "s.zarr").stdout
    data = json.loads(cli("info", "s.zarr", "--json").stdout)
    for hint in (
        "Smaller than the patch",
        "differ in spacing",
        "constant in 1 of 41 (odd)",
        "label is empty in 1 of 41 (odd)",
    ):
        assert hint in text
    assert text.count("\n") < 30
    values = np.concatenate([np.ones(243), *(image.ravel() for image, _ in arrays.values())])
    assert data["fields"]["image"]["channels"][0]["std"] == pytest.approx(values.std())
    assert [
        (entry["voxels"], entry["cases"]) for entry in data["fields"]["label"]["classes"][1:]
    ] == [
        (5760, 40),
        (40, 40),
    ]
    convert(tiff("e.tif", np.zeros((9, 9), "f4"), nodata=0), "e.zarr")
    assert "all nodata" in cli("info", "e.zarr").stdout


def test_preview_draws_a_label_where_it_is_and_at_the_true_aspect():
    image, label = np.zeros((2, 16, 32, 32), "u1")
    image[4:8, 8:16, 8:20], label[4:8, 8:16, 8:20] = 200, 1
    convert(
        image=volume("i.nrrd", image, spacing=(1, 1, 1)),
        label=volume("l.nrrd", label, spacing=(1, 1, 1)),
        patch=(16, 32, 32),
    )
    assert cli("preview", "s.zarr", "-o", "p.png", "--count", 1).exit_code == 0
    sheet = np.asarray(Image.open("p.png"))[80:270, :710].astype(int)
    tinted, white = (sheet == (255, 208, 208)).all(axis=2), (sheet == 255).all(axis=2)
    areas = [panel.sum() / (232 / 32) ** 2 for panel in np.split(tinted[:, 8:], 3, axis=1)]
    np.testing.assert_allclose(areas, [8 * 12, 4 * 12, 4 * 8], rtol=0.15)
    assert not white.any()
    for path in (tiff("a.tif", noise(4, 9, 9), nodata=3), npy("a.npy", noise(99))):
        convert(path, overwrite=True)
        assert cli("preview", "s.zarr").stdout == "preview.png\n"


def test_bench_and_demo(read_path):
    convert(npy("a.npy", noise(64, 64)), chunks=8)
    os.remove("a.npy")
    text = cli("bench", "s.zarr", "--seconds", 0, "--batch-size", 2).stdout
    assert (read_path in text, "not measured" in text) == (True, True)
    assert 3 < float(text.split("decoded")[1].split()[0]) <= 4
    if read_path == "native":
        assert cli("demo", "--keep", "demo").stdout.count("samples/s") == 2
        assert len(chunkify.open(Path("demo/ct.zarr"))) == 4
