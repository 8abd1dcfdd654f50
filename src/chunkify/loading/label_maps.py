"""`label_map`: which label each map is for."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from chunkify.errors import UsageError, listing, shown, suggestion
from chunkify.loading.labels import ClassMap
from chunkify.store.format.index import Index
from chunkify.store.format.schema import FieldSpec

LabelMap = ClassMap | Mapping[str, ClassMap]
"""Class numbers to new numbers, or one such map for each of some labels."""


def maps_by_label(
    label_map: LabelMap | None, index: Index, loaded: Sequence[FieldSpec]
) -> dict[str, ClassMap]:
    """Return the map of each label. A map that names no label applies to all `loaded` labels."""
    if label_map is None:
        return {}
    if names_fields(label_map):
        return _named_maps(label_map, index)
    class_map = checked_map(label_map)
    labels = [spec for spec in loaded if spec.role.holds_classes and len(spec.channels) == 1]
    renumbered = {old for old, new in class_map.items() if old != new}
    changed = [spec.name for spec in labels if renumbered & index.classes(spec).keys()]
    if len(changed) > 1:
        raise UsageError(
            f"label_map renumbers classes in each of {listing(changed)}. Give a map for each "
            f"label that is meant, as in label_map={{{changed[-1]!r}: {shown(dict(class_map))}}}."
        )
    return {spec.name: class_map for spec in labels}


def names_fields(label_map: object) -> bool:
    """Whether `label_map` has the form `{"cover": {4: 3}}`, and not `{4: 3}`."""
    return isinstance(label_map, Mapping) and any(isinstance(key, str) for key in label_map)


def _named_maps(label_map: Mapping[Any, Any], index: Index) -> dict[str, ClassMap]:
    maps = {name: checked_map(class_map) for name, class_map in label_map.items()}
    labels = [spec.name for spec in index.schema.labels if len(spec.channels) == 1]
    for name in maps:
        if name not in labels:
            hint = suggestion(name, labels)
            raise UsageError(f"label_map names {name!r}, which is no label of one channel. {hint}")
    return maps


def checked_map(class_map: Any) -> ClassMap:
    if not isinstance(class_map, Mapping) or not all(
        isinstance(n, int | np.integer) and abs(int(n)) < 2**63
        for pair in class_map.items()
        for n in pair
    ):
        raise UsageError(
            "label_map takes class numbers to new numbers, as in {4: 3}, or for one label, as in "
            "{'cover': {4: 3}}. To ignore a class, convert with nodata='label:4'."
        )
    return class_map
