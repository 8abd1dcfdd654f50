"""Find the conventions that a field's files share, so that the odd ones can follow them."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from chunkify.conversion.inspect.parts import Part, Parts, sources_of
from chunkify.sources.ops.colours import white_of
from chunkify.sources.ops.values import lacks_nodata
from chunkify.sources.source import Source
from chunkify.spec.roles import IMAGE
from chunkify.spec.rules import FieldRules, StoreSpec


def with_conventions(spec: StoreSpec, cases: Collection[Parts]) -> StoreSpec:
    """Settle each field's depth, nodata value and order of bands. What `--like` gave stays."""
    for name, rules in spec.stored_fields.items():
        if rules.has_early_defaults:
            continue
        parts = [part for case in cases for part in case[name]]
        lacking = Counter(
            key for key, file in parts if isinstance(file, Source) and lacks_nodata(file)
        )
        files = Counter(part.key for part in parts)
        declared = declared_nodata(parts, rules).items()
        usual = {key: nodata for key, nodata in declared if 2 * lacking[key] <= files[key]}
        spec = spec.with_field(name, assumed_nodata=rules.assumed_nodata | usual)
        if not rules.is_label:
            white = max(filter(None, map(white_of, sources_of(parts))), default=None)
            order = rules.band_order or _usual_band_names(parts)
            spec = spec.with_field(name, white=rules.white or white, band_order=order)
    images = [name for name, role in spec.roles.items() if role is IMAGE]
    for name in images[1:]:
        first = spec.fields[images[0]]
        rules = spec.fields[name]
        if rules.channels or not rules.band_order:
            continue
        if first.channels and set(first.channels) <= set(rules.band_order):
            spec = spec.with_field(name, band_order=first.channels, follows_first_image=True)
        elif sorted(first.band_order) == sorted(rules.band_order):
            spec = spec.with_field(name, band_order=first.band_order)
    return spec


def declared_nodata(parts: Iterable[Part], rules: FieldRules) -> dict[str, float]:
    """Return the nodata value of each channel whose files declare only one."""
    values: dict[str, set[float]] = {}
    types: dict[str, set[str]] = {}
    for key, source in parts:
        if isinstance(source, Source) and source.grid.located:
            declared = {band.nodata for band in source.bands if not math.isnan(band.nodata)}
            values.setdefault(key, set()).update(declared)
            types.setdefault(key, set()).add(source.dtype.name)
    single = {key: min(found) for key, found in values.items() if len(found) == 1}
    # 0 or 255 may be data in a file of another type, whereas -9999 means nodata in any.
    single = {key: value for key, value in single.items() if value < -1 or len(types[key]) == 1}
    # Many tools call a mask's background nodata.
    usable = (key for key, value in single.items() if value or not rules.is_label)
    return {key: single[key] for key in usable if math.isfinite(single[key])}


def _usual_band_names(parts: Sequence[Part]) -> tuple[str, ...]:
    """Return the names that most files give their bands, if one file holds all the channels."""
    files = sources_of(part for part in parts if not part.key)
    counts = Counter(tuple(band.name or "" for band in file.bands) for file in files)
    names = counts.most_common(1)[0][0] if counts else ()
    return names if all(names) and 1 < len(set(names)) == len(names) else ()
