"""Checks that the classes and the values which the options name are in the files."""

import contextlib
from collections.abc import Iterator

import numpy as np

from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, ambiguity
from chunkify.conversion.inspect.parts import segments_of
from chunkify.errors import SourceError, listing
from chunkify.sources.ops.values import is_valid, slabs_of
from chunkify.sources.source import Source
from chunkify.spec.roles import MASK

_SAMPLED_MASKS = 4
_FLAG_LIMIT = 32  # The values of a mask of classes are below this, as are the numbers of bits.


def missing_classes(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse a case that lacks a chosen class and has a name that may stand for it."""
    for name, rules in subject.spec.stored_fields.items():
        if not (rules.classes and rules.class_numbers) or rules.optional:
            continue
        names = {
            case.name: {segment.name for segment in segments_of(case.parts[name])}
            for case in subject.cases
        }
        for wanted, number in rules.class_numbers.items():
            others = set().union(*(found for found in names.values() if wanted in found))
            others |= rules.class_numbers.keys()
            for case in subject.fresh:
                if wanted not in names[case.name] and (odd := sorted(names[case.name] - others)):
                    text = (
                        f"Case {case.name!r} has no {wanted!r}, which would be learnt as "
                        f"background, and has {listing(map(repr, odd))}. If one is that class, "
                        f"give both its number: --classes '{wanted}={number},{odd[0]}={number}'."
                    )
                    yield ambiguity(case.name, text, "missing-classes")


def unmatched_masks(subject: Subject) -> Iterator[Diagnostic]:
    """Refuse `--invalid` values that look like bits, and are nowhere in a mask of flags."""
    for name, rules in subject.spec.fields.items():
        numbers = [
            n
            for n in rules.invalid
            if isinstance(n, int) and (n < _FLAG_LIMIT or n.bit_count() == 1)
        ]
        if rules.role is not MASK or rules.threshold is not None or numbers != list(rules.invalid):
            continue
        files = subject.fresh_files(name)
        sample = files[:: len(files) // _SAMPLED_MASKS + 1]
        with contextlib.suppress(SourceError):  # The conversion reports it.
            if sample and all(_has_only_other_flags(file, numbers) for file in sample):
                text = (
                    f"No pixel of {sample[0].path} is {listing(numbers)}, so nothing would be "
                    "masked, and its values look like quality bits. Name the bits that mean no "
                    "data, as in --invalid bit3,bit4."
                )
                yield ambiguity(None, text, "unmatched-mask")


def _has_only_other_flags(mask: Source, numbers: list[int]) -> bool:
    if mask.dtype.kind not in "iu" or len(mask.bands) > 1:
        return False
    has_flags = False
    for _, slab in slabs_of(mask):
        values = slab.data[is_valid(mask, slab)]
        if np.isin(slab.data, numbers).any() or ((values > 0) & (values < _FLAG_LIMIT)).any():
            return False
        has_flags |= not np.isin(values, (0, 255, 65535)).all()
    return has_flags
