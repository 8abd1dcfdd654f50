"""What a Sentinel-2 product declares of its bands. Their JPEG 2000 files do not."""

import functools
import re
import xml.etree.ElementTree as ElementTree
from dataclasses import replace

from chunkify.files import access
from chunkify.files.urls import join
from chunkify.sources.failures import blaming
from chunkify.sources.source import Source

_BAND_FILE = re.compile(r"(.*)/GRANULE/.*_B(\d[\dA])(_\d\dm)?\.jp2", re.DOTALL)
_BANDS = ("01", "02", "03", "04", "05", "06", "07", "08", "8A", "09", "10", "11", "12")
_METADATA = ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml")
_OFFSET = -1000.0
_FIRST_BASELINE_WITH_OFFSET = 400


def with_product_metadata(source: Source) -> Source:
    """Give a spectral band its product's offset, and 0 as nodata. Any other file stays as it is."""
    found = _BAND_FILE.fullmatch(source.path.replace("\\", "/"))
    if not found or "/IMG_DATA/" not in found[0] or found[2] not in _BANDS:
        return source
    root = source.path[: found.end(1)]
    if metadata := next(filter(access.may_exist, (join(root, name) for name in _METADATA)), None):
        offsets = _offsets(metadata, access.entry(metadata))
        offset = offsets.get(_BANDS.index(found[2]), 0.0)
        source = source.noting(files=(*source.origin.files, metadata))
    elif baseline := re.search(r"S2\w_MSIL\w+_N(\d{4})_[^/\\]*$", root):
        offset = _OFFSET if int(baseline[1]) >= _FIRST_BASELINE_WITH_OFFSET else 0.0
    else:
        return source
    bands = (
        replace(band, nodata=0, nodata_declared=True, offset=offset + 0.0) for band in source.bands
    )
    return replace(source, bands=tuple(bands))


@functools.lru_cache(maxsize=256)
def _offsets(path: str, version: object) -> dict[int, float]:
    with blaming(path):
        product = ElementTree.fromstring(access.read_start(path))
        items = (
            item
            for kind in ("BOA", "RADIO")
            for item in product.iterfind(f".//{{*}}{kind}_ADD_OFFSET")
        )
        return {int(item.attrib["band_id"]): float(item.text or 0) for item in items}
