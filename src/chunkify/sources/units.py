"""Units of length, as headers spell them."""

import re
import unicodedata

_MILLIMETRES = {
    "m|met(er|re)s?": 1e3,
    "cm|centimet(er|re)s?": 10.0,
    "mm|millimet(er|re)s?": 1.0,
    r"[uμ]m|\\u00b5m|microns?|micromet(er|re)s?": 1e-3,  # ImageJ escapes its µ.
    "nm|nanomet(er|re)s?": 1e-6,
    "å|angstroms?": 1e-7,
    "inch(es)?": 25.4,
}


def millimetres(unit: object) -> float | None:
    """Return a unit's length in millimetres, or None if it is no length, such as `pixel`."""
    word = unicodedata.normalize("NFKC", str(unit)).strip(' "').lower()
    return next((mm for names, mm in _MILLIMETRES.items() if re.fullmatch(names, word)), None)
