"""The units of files that are joined into one source, as tiles or as slices."""

from collections.abc import Sequence
from dataclasses import replace

from chunkify.sources.source import Question, Source
from chunkify.sources.units import same_unit


def with_one_unit(pieces: Sequence[Source]) -> list[Source]:
    """Give the first piece, which describes the whole, the units of all. Ask if they differ."""
    first = pieces[0]
    firsts: dict[int, Source] = {}
    questions = list(first.origin.questions)
    for piece in pieces:
        for at, unit in ((at, band.unit) for at, band in enumerate(piece.bands) if band.unit):
            other = firsts.setdefault(at, piece)
            if not same_unit(unit, other.bands[at].unit):
                text = (
                    f"{piece.path} gives band {at + 1} in {unit!r}, and {other.path} in "
                    f"{other.bands[at].unit!r}. Save them in one unit."
                )
                questions.append(Question("mixed-units", text))
    bands = tuple(
        replace(band, unit=firsts.get(at, first).bands[at].unit)
        for at, band in enumerate(first.bands)
    )
    return [replace(first, bands=bands).noting(questions=tuple(questions)), *pieces[1:]]
