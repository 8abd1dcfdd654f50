"""Keep the numbers that a store gives the words of its attrs, in updates and under `--like`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from chunkify.spec.rules import StoreSpec
from chunkify.store.format.index import Index
from chunkify.store.preparation import vocabularies_of


def with_vocabularies(
    spec: StoreSpec, index: Index | None, attrs: Iterable[Mapping[str, Any]]
) -> StoreSpec:
    """Record the stored words of each attr that gains new ones, so they keep their numbers."""
    stored = vocabularies_of(index) if index else {}
    words = {(name, word) for name in stored for word in stored[name]}
    cells = ((name, row.get(name)) for row in attrs for name in stored)
    growing = {name for name, cell in cells if cell is not None and (name, str(cell)) not in words}
    return replace(spec, vocabularies=spec.vocabularies | {n: stored[n] for n in sorted(growing)})
