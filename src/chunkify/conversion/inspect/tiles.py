"""Tiles that the cases share, as those of a pattern such as `cover/*.tif`."""

from collections.abc import Iterator
from dataclasses import replace

from chunkify.conversion.diagnostics import Diagnostic, error
from chunkify.conversion.find.findings import Files, FoundCase
from chunkify.conversion.inspect.headers import Headers, first_source
from chunkify.conversion.inspect.parts import grid_key
from chunkify.errors import SourceError
from chunkify.geometry.grids import Grid
from chunkify.sources.ops.longitudes import facing
from chunkify.sources.ops.mosaic import is_map
from chunkify.sources.ops.resample import overlaps
from chunkify.sources.source import Source
from chunkify.spec.rules import StoreSpec
from chunkify.store.ground import meeting_pairs


def with_shared_tiles(
    cases: dict[str, FoundCase], shared: Files, headers: Headers, spec: StoreSpec
) -> tuple[dict[str, FoundCase], list[Diagnostic]]:
    """Give each case the shared tiles that it touches.

    Shared files that are not maps, or that are of the first field, go to every case.
    """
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
            chosen = [pairs[at] for at in touched[name]] if name in touched else pairs
            cases[name] = replace(case, files=case.files | {field: chosen})
            if not (chosen or spec.fields[field].optional):
                text = (
                    f"No file of {field}, such as {pairs[0][1]}, lies on case {name!r} "
                    f"({grids[name][0]}). Add its tile, allow that with --optional {field}, or "
                    "leave the case out with --skip-bad."
                )
                diagnostics.append(error(name, text))
    return cases, diagnostics


def _first_grids(case: FoundCase, headers: Headers) -> Iterator[Grid]:
    """Yield the different grids of the maps in a case's first field."""
    field = next((name for name, _ in case.paths), "")
    seen = set()
    for _, path in case.files.get(field, ()):
        source = first_source(headers[field, path])
        if source and is_map(source) and (key := grid_key(source.grid)) not in seen:
            seen.add(key)
            yield source.grid


def _touched(tiles: list[Source], grids: dict[str, list[Grid]]) -> dict[str, list[int]]:
    """Return the numbers of the tiles that each case touches.

    A case is left out if it has a CRS and the tiles have none, or the other way round.
    """
    has_crs = {bool(tile.grid.crs) for tile in tiles}
    comparable = [
        (name, grid) for name in grids for grid in grids[name] if {bool(grid.crs)} == has_crs
    ]
    found: dict[str, set[int]] = {name: set() for name, _ in comparable}
    for at, near in meeting_pairs([grid for _, grid in comparable], [tile.grid for tile in tiles]):
        name, grid = comparable[at]
        found[name] |= {n for n in near.tolist() if overlaps(facing(tiles[n], grid).grid, grid)}
    return {name: sorted(numbers) for name, numbers in found.items()}
