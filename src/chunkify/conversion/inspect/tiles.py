"""Give each case the shared tiles that it touches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from chunkify.conversion.diagnostics import Diagnostic, error
from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.headers import Header, Key
from chunkify.errors import SourceError
from chunkify.geometry.grids import Grid
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.mosaic import is_map
from chunkify.sources.ops.resample import overlaps
from chunkify.sources.source import MultiCase, Source
from chunkify.spec.rules import StoreSpec
from chunkify.store.ground import meeting_pairs


def with_shared_tiles(
    cases: dict[str, FoundCase], shared: Files, headers: Mapping[Key, Header], spec: StoreSpec
) -> tuple[dict[str, FoundCase], list[Diagnostic]]:
    """Files that are no maps, and those of the first field, go to every case."""
    cases = dict(cases)
    diagnostics: list[Diagnostic] = []
    for field, pairs in shared.items():
        contents = [headers[field, path] for _, path in pairs]
        if failures := [content for content in contents if isinstance(content, SourceError)]:
            diagnostics += (error(None, str(failure)) for failure in failures)
            continue
        tiles = [tile for tile in contents if isinstance(tile, Source) and is_map(tile)]
        grids = {name: list(_first_grids(case, headers)) for name, case in cases.items()}
        are_tiles = len(tiles) == len(pairs) and field != next(iter(spec.fields))
        touched = _touched(tiles, grids) if are_tiles else {}
        for name, case in cases.items():
            own = [pairs[at] for at in touched[name]] if name in touched else pairs
            cases[name] = replace(case, files=case.files | {field: own})
            if not (own or spec.fields[field].optional):
                text = (
                    f"No file of {field}, such as {pairs[0][1]}, lies on case {name!r} "
                    f"({grids[name][0]}). Add its tile, allow that with --optional {field}, or "
                    "leave the case out with --skip-bad."
                )
                diagnostics.append(error(name, text))
    return cases, diagnostics


def _first_grids(case: FoundCase, headers: Mapping[Key, Header]) -> Iterator[Grid]:
    """Yield the different grids of the maps in a case's first field."""
    field, seen = next((name for name, _ in case.paths), ""), set()
    for _, path in case.files.get(field, ()):
        header = headers[field, path]
        source = header.first if isinstance(header, MultiCase) else header
        if isinstance(source, Source) and is_map(source):
            grid = source.grid
            if (key := (grid.shape, grid.crs, grid.affine.tobytes())) not in seen:
                seen.add(key)
                yield grid


def _touched(tiles: list[Source], grids: dict[str, list[Grid]]) -> dict[str, list[int]]:
    """Return the tiles of each case whose place can be compared with theirs."""
    has_crs = {bool(tile.grid.crs) for tile in tiles}
    owned = [(name, grid) for name in grids for grid in grids[name] if {bool(grid.crs)} == has_crs]
    found: dict[str, set[int]] = {name: set() for name, _ in owned}
    for at, near in meeting_pairs([grid for _, grid in owned], [tile.grid for tile in tiles]):
        name, grid = owned[at]
        found[name] |= {n for n in near.tolist() if overlaps(facing(tiles[n], grid).grid, grid)}
    return {name: sorted(numbers) for name, numbers in found.items()}
