"""Units of length, as headers spell them. They include all of OME's."""

import re
import unicodedata

_PREFIXES = {
    **{"Y": "yotta", "Z": "zetta", "E": "exa", "P": "peta", "T": "tera", "G": "giga", "M": "mega"},
    **{"k": "kilo", "": "", "m": "milli", "u": "micro", "n": "nano", "p": "pico", "f": "femto"},
    **{"a": "atto", "z": "zepto", "y": "yocto"},
}
"""The metric prefixes from 10**24 down, in steps of a thousand."""
_POWERS = {prefix: 24 - 3 * at for at, pair in enumerate(_PREFIXES.items()) for prefix in pair} | {
    **{"h": 2, "hecto": 2, "da": 1, "deca": 1, "deka": 1},
    **{"d": -1, "deci": -1, "c": -2, "centi": -2},
}
_OTHER_UNITS_MM = {
    "microns?": 1e-3,
    "å|angstroms?": 1e-7,
    "thou": 0.0254,
    "pt": 25.4 / 72,
    "li": 25.4 / 12,
    "in|inch(es)?": 25.4,
    "ft|foot|feet": 304.8,
    "yd|yards?": 914.4,
    "mi|miles?": 1_609_344.0,
    "ua": 1.495978707e14,
    "ly": 9.4607304725808e18,
    "pc|parsecs?": 3.0856775814913673e19,
}


def millimetres(unit: object) -> float | None:
    """Return a unit's length in millimetres, or None if it is no length, such as `pixel`."""
    word = unicodedata.normalize("NFKC", str(unit)).strip(' "')
    word = re.sub(r"μ|\\u00[bB]5", "u", word)  # ImageJ escapes its µ.
    word = word if re.fullmatch("[YZEPTGM]m", word) else word.lower()
    metric = re.fullmatch(r"(\w*?)(m|met(er|re)s?)", word)
    if metric and metric[1] in _POWERS:
        return float(f"1e{_POWERS[metric[1]] + 3}")
    return next((mm for names, mm in _OTHER_UNITS_MM.items() if re.fullmatch(names, word)), None)


def same_unit(first: str, second: str) -> bool:
    """Whether two units are spelt alike, or are the same length, as `m` and `metre` are."""
    if first == second:
        return True
    length = millimetres(first)
    return length is not None and length == millimetres(second)
