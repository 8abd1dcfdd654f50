"""Whether a metadata file still says what it must, whatever users and other tools added to it."""

import json
from typing import Any

_DECODING_KEYS = (
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "storage_transformers", "dimension_names"),
)


def is_sound(key: str, found: bytes, expected: bytes) -> bool:
    """Return whether all that decoding needs is as expected, and nothing else contradicts it.

    Attributes may be missing or added: a user's own, and those that a later release writes.
    """
    if found == expected or not key.endswith(".json"):
        return found == expected
    actual, wanted = _parsed(found), _parsed(expected)
    if any(_decoding(actual, name) != _decoding(wanted, name) for name in _DECODING_KEYS):
        return False
    return _agree(actual, wanted)


def with_users_attributes(key: str, found: bytes | None, expected: bytes) -> bytes:
    """Return what to write in place of a file, keeping the attributes that users added."""
    if found is None or not key.endswith(".json"):
        return expected
    present, wanted = _parsed(found).get("attributes"), _parsed(expected)
    if not isinstance(present, dict) or present.keys() <= wanted["attributes"].keys():
        return expected
    return json.dumps(wanted | {"attributes": present | wanted["attributes"]}, indent=1).encode()


def _parsed(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}


def _decoding(document: dict[str, Any], name: str) -> Any:
    """Return one key's value, without the changes that zarr-python makes when it saves again."""
    value = document.get(name)
    return None if value == [] and name != "shape" else _without_byte_order(value, document)


def _without_byte_order(value: Any, document: dict[str, Any]) -> Any:
    """Drop the byte order of single bytes, as zarr-python does. Ours is always little-endian."""
    if isinstance(value, list):
        return [_without_byte_order(item, document) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("name") == "bytes" and document.get("data_type") in ("uint8", "int8", "bool"):
        return "bytes"
    return {name: _without_byte_order(item, document) for name, item in value.items()}


def _agree(found: Any, expected: Any) -> bool:
    """Return whether two JSON values are equal wherever both have a key or an item."""
    if isinstance(found, dict) and isinstance(expected, dict):
        # Another PROJ may know another code for a CRS.
        shared = (name for name in found.keys() & expected.keys() if not name.startswith("proj:"))
        return all(_agree(found[name], expected[name]) for name in shared)
    if isinstance(found, list) and isinstance(expected, list):
        return all(map(_agree, found, expected))
    return bool(found == expected)
