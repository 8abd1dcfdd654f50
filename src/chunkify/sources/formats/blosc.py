"""Blosc2's `.b2nd` arrays, which nnU-Net's preprocessing writes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from chunkify.errors import SourceError, missing_extra
from chunkify.files import access
from chunkify.geometry.boxes import Box
from chunkify.sources.formats.arrays import array_source
from chunkify.sources.formats.axes import ArrayHeader
from chunkify.sources.source import MultiCase, Source, Workspace
from chunkify.spec.rules import FieldRules


def inspect_b2nd(path: str, rules: FieldRules) -> Source | MultiCase:
    with _opened(path) as array:
        opener = functools.partial(_open_values, path)
        header = ArrayHeader(path, array.shape, array.dtype, opener, chunks=array.blocks)
    return array_source(header, rules)


def _open_values(path: str, workspace: Workspace) -> Callable[[Box], Any]:
    return workspace.enter_context(_opened(path)).__getitem__


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    try:
        import blosc2
    except ImportError:
        raise missing_extra(f"{path} is a Blosc2 array, which needs blosc2", "b2nd") from None
    with access.on_disk(path) as local:
        array = blosc2.open(local, mode="r", dparams={"nthreads": 1})
        if not isinstance(array, blosc2.NDArray):
            raise SourceError(
                f"{path} holds a {type(array).__name__}, and no array. Save its values with "
                "blosc2.asarray."
            )
        yield array
