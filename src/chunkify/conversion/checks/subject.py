"""What every check is given."""

from collections.abc import Collection, Iterator, Sequence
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
    """Those that are about to be converted. Only their voxels may be read."""
    schema: Schema
    spec: StoreSpec
    request: Request
    is_new: bool
    """Whether the schema is that of these cases, and not of a store."""
    stored_paths: Collection[str]
    """The source files of the store's cases, or their digests."""

    def files(self, *fields: str) -> Iterator[Source]:
        """Yield what some fields' files gave in all cases, before it was aligned."""
        for case in self.cases:
            for field in fields:
                yield from sources_of(case.parts[field])
