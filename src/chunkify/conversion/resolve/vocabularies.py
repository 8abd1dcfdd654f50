"""Keep the numbers that a store gives the words of its attrs, in updates and under `--like`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from chunkify.files.columns import vocabulary_of
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.index import Index

_FEW_CASES = 20


def vocabularies_of(index: Index) -> dict[str, tuple[str, ...]]:
    """Return the words of each attr of text, in their order. One that names cases is left out."""
    known, rows = index.history.spec.vocabularies, list(map(index.attrs, range(len(index))))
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


def with_vocabularies(
    spec: StoreSpec, index: Index | None, attrs: Iterable[Mapping[str, Any]]
) -> StoreSpec:
    """Record the words of each attr that an update adds to, so that none gets another number."""
    stored = vocabularies_of(index) if index else {}
    words = {(name, word) for name in stored for word in stored[name]}
    cells = ((name, row.get(name)) for row in attrs for name in stored)
    growing = {name for name, cell in cells if cell is not None and (name, str(cell)) not in words}
    return replace(spec, vocabularies=spec.vocabularies | {n: stored[n] for n in sorted(growing)})
