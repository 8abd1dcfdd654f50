"""How a store was prepared, as the spec that `--like` copies and that a setup keeps."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from chunkify.errors import SourceError
from chunkify.files.columns import vocabulary_of
from chunkify.files.text import print_note, read_json
from chunkify.geometry.crs import unit_of
from chunkify.numeric.digests import digest
from chunkify.spec.rules import FieldRules, GridRules, LayoutRules, Legend, StoreSpec
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec

SETUP_KEY, SETUP_VERSION = "chunkify_setup", 1
_FEW_CASES = 20
_MOST_CLASSES = 4096  # More are instances, whose numbers mean nothing to a model.


def spec_for_others(index: Index) -> StoreSpec:
    """Return the spec that prepares other data as this store was prepared.

    It includes what the store's own cases decided, but not their position or their layout.
    """
    spec = index.history.spec
    fields = {
        name: replace(rules, is_inherited=True, blank=None, is_tiled=False)
        for name, rules in spec.fields.items()
    }
    for stored in index.schema.fields:
        rules = _with_names(fields[stored.name], stored)
        classes = tuple(index.classes(stored)) if rules.is_label else ()
        rules = replace(rules, inherited_classes=classes if len(classes) <= 2 else ())
        fields[stored.name] = replace(rules, raw_units=index.raw_units(stored))
    layout = LayoutRules(index.schema.patch)
    grid = _grid_rules(index)
    mark = digest(StoreSpec(fields, grid).to_json())
    vocabularies = vocabularies_of(index)
    legends = legends_of(index)
    return StoreSpec(fields, grid, layout, spec.keypoint_array, vocabularies, legends, mark)


def read_setup(path: str) -> tuple[StoreSpec, Any]:
    """Return the two halves of a setup's file: the spec, and the JSON that describes samples."""
    data = read_json(path, print_note)
    try:
        if data[SETUP_KEY] > SETUP_VERSION:
            raise SourceError(f"{path} is the setup of a later release. Upgrade chunkify.")
        return StoreSpec.from_json(data["preparation"]), data["samples"]
    except (KeyError, TypeError, ValueError):
        raise no_setup(path) from None


def no_setup(path: str) -> SourceError:
    return SourceError(f"{path} is no setup. Write one with loader.setup.save(path).")


def legends_of(index: Index) -> dict[str, Legend]:
    """Return each label's legend. A store without labels returns those that `--like` gave it."""
    inherited = index.history.spec.legends
    return {
        label.name: _legend(index, label, inherited.get(label.name, Legend()))
        for label in index.schema.labels
    } or inherited


def _legend(index: Index, label: FieldSpec, inherited: Legend) -> Legend:
    if len(label.channels) > 1:
        classes = dict(enumerate(label.channels, 1))
        regions: dict[str, tuple[int, ...]] = {name: (n,) for n, name in classes.items()}
        return Legend(classes, regions=regions, has_channels=True)
    rules = index.history.spec.fields[label.name]
    classes = inherited.classes | index.classes(label)
    classes = classes if len(classes) <= _MOST_CLASSES else label.class_names
    return Legend(dict(sorted(classes.items())), label.palette, rules.regions, rules.region_classes)


def vocabularies_of(index: Index) -> dict[str, tuple[str, ...]]:
    """Return the ordered values of each text attr, except attrs that are unique to each case."""
    known = index.history.spec.vocabularies
    rows = list(map(index.attrs, range(len(index))))
    texts = {name for row in rows for name, cell in row.items() if isinstance(cell, str)}
    found = {
        name: tuple(vocabulary_of((row.get(name) for row in rows), known.get(name, ())))
        for name in sorted(texts | known.keys())
    }
    return {
        name: words
        for name, words in found.items()
        if name in known or not len(words) == len(rows) > _FEW_CASES
    }


def _with_names(rules: FieldRules, stored: FieldSpec) -> FieldRules:
    """Return a field's rules with the names of its stored classes or channels."""
    if rules.is_label:
        return replace(rules, class_names=stored.class_names, palette=stored.palette)
    # Numbered channels mean that all of a file's channels were taken, unless some were chosen.
    is_numbered = all(re.fullmatch(r"(band|c)\d+", name) for name in stored.channels)
    takes_all = is_numbered and (not rules.channels or bool(rules.channel_names))
    return replace(
        rules,
        channels=() if takes_all else stored.channels,
        channel_names=stored.channels,
        categorical=tuple(stored.channels[at] for at in stored.class_layers),
    )


def _grid_rules(index: Index) -> GridRules:
    """Return a store's rules, with the spacing and the orientation that all its cases share."""
    rules = index.history.spec.grid
    grids = [index.grid(case) for case in range(len(index))]
    first = grids[0]
    orientations = {grid.orientation for grid in grids}
    spacings = np.array([grid.spacing for grid in grids])
    share_spacing = (
        first.has_spacing and not rules.resize and np.allclose(spacings, spacings[0], rtol=1e-3)
    )
    return replace(
        rules,
        spacing=rules.target_spacing or (first.spacing if share_spacing else None),
        orient=(first.orientation or None) if len(orientations) == 1 else None,
        crs=rules.crs or (rules.frame.crs if rules.frame else None),
        align=rules.may_resample,
        unit=unit_of(first.crs),
        frame=None,
        found_spacing=None,
    )
