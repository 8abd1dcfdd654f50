"""Stable names for values."""

from __future__ import annotations

import hashlib
import json


def digest(*values: object) -> str:
    """Return a stable 128-bit name for JSON values."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
