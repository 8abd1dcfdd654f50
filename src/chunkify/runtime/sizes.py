"""Sizes in bytes, as people write them."""

import re

from chunkify.errors import UsageError, shown

MIB = 1 << 20


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as `8GB` or `512 MiB`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*([kmgt]?)(i?)(b?)", str(size).strip().lower())
    if not match:
        raise UsageError(f"Cannot read the size {shown(size)}. Write it like 8GB or 512MiB.")
    number, prefix, binary, suffix = match.groups()
    base = 1000 if suffix and not binary else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"
