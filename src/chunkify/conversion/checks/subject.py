"""What every check is given."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from chunkify.conversion.align.assembly import CasePlan
from chunkify.conversion.inspect.parts import sources_of
from chunkify.conversion.options.request import Request
from chunkify.sources.source import Source
from chunkify.spec.rules import StoreSpec
from chunkify.store.format.schema import Schema


@dataclass(frozen=True)
class Subject:
    cases: Sequence[CasePlan]
    fresh: Sequence[CasePlan]
    """The cases that are about to be converted. Only their voxels may be read."""
    schema: Schema
    spec: StoreSpec
    request: Request
    is_new: bool
    """Whether the schema is that of these cases, and not of a store."""
    stored_paths: Collection[str]
    """The source files of the store's cases, or their digests."""

    def files(self, field: str) -> list[Source]:
        """Return what a field's files gave in all cases, before it was aligned."""
        return [file for case in self.cases for file in sources_of(case.parts[field])]

    def fresh_files(self, field: str) -> list[Source]:
        """Return the same for only the cases that are about to be converted."""
        return [file for case in self.fresh for file in sources_of(case.parts[field])]
