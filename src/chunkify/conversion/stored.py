"""A stored field as a source, and a stored case's own sources."""

import functools

import numpy as np

from chunkify.conversion.assembly import CasePlan, assemble, hints_for
from chunkify.conversion.recipe import Settings
from chunkify.conversion.survey import inspect_as
from chunkify.conversion.target import Choices
from chunkify.errors import SourceError
from chunkify.geometry import Box
from chunkify.sources.source import Band, Read, Slab, Source, Workspace
from chunkify.store.case import read_box
from chunkify.store.index import Index
from chunkify.store.outputs import Op


def stored_source(index: Index, case: int, field: int, channels: range | None = None) -> Source:
    spec = index.schema.fields[field]
    channels = channels or range(len(spec.channels))
    encoding = index.layout(case).encodings[field]
    rows = index.columns[f"{spec.name}/bands"][case].tolist()

    def open_field(workspace: Workspace) -> Read:
        def read(box: Box) -> Slab:
            valid = (read_box(index, case, field, box, range(n, n + 1), Op.VALID) for n in channels)
            mask = np.concatenate([*valid]) if encoding.masked else None
            return Slab(read_box(index, case, field, box, channels), mask)

        return read

    bands = tuple(Band(spec.channels[n], *rows[n]) for n in channels)
    return Source(
        f"{index.storage.url} ({index.describe([case])})",
        index.grid(case),
        encoding.dtype,
        bands,
        open_field,
        masked=encoding.masked,
        categorical=spec.is_label,
    )


def original_case(index: Index, case: int) -> CasePlan:
    """The case as its source files give it today."""
    files = index.provenance(case).files
    if not files:
        raise SourceError(f"{index.storage.url} is a prediction, and has no source files.")
    settings, choices = (
        Settings.from_json(index.history.settings),
        Choices.from_json(index.history.resolved),
    )
    roles = {spec.name: spec.role for spec in index.schema.fields}
    header = functools.partial(inspect_as, hints=hints_for(settings, choices))
    return assemble(index.names[case], files, roles, header, settings, choices, index.storage.url)
