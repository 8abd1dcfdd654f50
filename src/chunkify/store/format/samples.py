"""A unit's samples file: its cases' class positions and validity maps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from chunkify.store.format.packing import Packed, pack, ragged
from chunkify.store.format.units import Unit
from chunkify.store.storage.base import Storage


def encode_samples(unit: Unit, cases: Sequence[bytes]) -> bytes:
    """Encode a unit's samples file from the packed statistics of each of its slots."""
    return pack({"token": np.frombuffer(unit.token.encode(), np.uint8), **ragged("cases", cases)})


def read_samples(storage: Storage, unit: Unit) -> Packed:
    return decode_samples(unit, storage.read(unit.samples_key))


def decode_samples(unit: Unit, data: bytes) -> Packed:
    """Decode a unit's samples file. Raise ValueError if it is damaged."""
    samples = Packed(data)
    if "token" not in samples or samples["token"].tobytes() != unit.token.encode():
        raise ValueError("it belongs to other cases")
    return samples
