"""`help()` is enough: every public name describes its arguments, and its example runs."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
from helpers import cli, convert

import chunkify
from chunkify.cli.phantoms import write_phantoms

pytest.importorskip("torch")
import chunkify.torch

MADE_BY_CHUNKIFY = (chunkify.Store, chunkify.Case, chunkify.Field, chunkify.Setup)


def public_items():
    for module in (chunkify, chunkify.augment, chunkify.torch):
        for name in module.__all__:
            item = getattr(module, name)
            if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
                yield pytest.param(item, id=name)
                members = vars(item) if inspect.isclass(item) else ()
                for member in members:
                    if not member.startswith("_") and inspect.isroutine(getattr(item, member)):
                        yield pytest.param(getattr(item, member), id=f"{name}.{member}")


@pytest.mark.parametrize("item", list(public_items()))
def test_each_argument_is_described_and_the_example_runs(item):
    text = inspect.cleandoc(item.__doc__)
    section = re.search(r"^Args:\n(.*?)\n\n", text, re.DOTALL | re.MULTILINE)
    described = re.findall(r"^    (\w+): ", section[1], re.MULTILINE) if section else []
    arguments = () if item in MADE_BY_CHUNKIFY else inspect.signature(item).parameters
    assert sorted(described) == sorted(set(arguments) - {"self"})
    assert "docs/" not in text

    if item is chunkify.Loader.keras:
        pytest.importorskip("keras")
    write_phantoms(Path(), 4, (24, 32, 32))
    Path("a.csv").write_text("case,site\nct_0,north\nct_1,south\nct_2,north\nct_3,south\n")
    patterns = {"image": "images/{case}.nrrd", "label": "masks/{case}_seg.nrrd"}
    convert(output="ct.zarr", patch=16, attrs="a.csv", **patterns)
    example = doctest.DocTestParser().get_doctest(text, {"chunkify": chunkify}, "", None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert (failed, attempted > 0) == (0, True)


def test_the_two_loaders_have_the_same_defaults():
    ours, theirs = (
        {
            name: parameter.default
            for name, parameter in inspect.signature(loader).parameters.items()
        }
        for loader in (chunkify.Loader, chunkify.torch.PatchLoader)
    )
    assert theirs == ours | {"device": None}


def test_the_options_of_convert_are_grouped_by_purpose():
    sections = re.split(r"\n\n(?=\S)", cli("convert", "--help").stdout)
    [grid] = [section for section in sections if section.startswith("Bringing them to one grid")]
    assert ("--spacing" in grid, "--workers" in grid) == (True, False)
