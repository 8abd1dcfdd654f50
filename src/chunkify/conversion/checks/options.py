"""Checks that the options which were given found something to apply to."""

import itertools
from collections.abc import Iterator

from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, warning
from chunkify.conversion.options.declarations import flag
from chunkify.conversion.options.per_field import PerField
from chunkify.errors import UsageError, suggestion
from chunkify.sources.ops.channels import default_channel_name
from chunkify.sources.readers import READER_OPTIONS


def unused_options(subject: Subject) -> Iterator[Diagnostic]:
    """Warn of an option that all files ignore, or all files of a field that it names."""
    request = subject.request
    fields = subject.spec.fields
    for key in (key for key in (*READER_OPTIONS, "voxel_size") if key in request.rules):
        if key == "array" and request.keypoints:
            continue
        given = request.rules[key]
        named = (
            [[name] for name in given.named if name in fields]
            if isinstance(given, PerField)
            else []
        )
        with_rule = [
            name for name, rules in fields.items() if getattr(rules, key) not in (None, ())
        ]
        with_rule = [
            name for name in with_rule if key != "channel_axis" or not fields[name].is_label
        ]
        for names in [*named, with_rule]:
            files = [
                part.content
                for case in subject.cases
                for name in names
                for part in case.parts[name]
            ]
            if files and all(key in file.origin.ignored for file in files):
                yield warning(
                    f"{flag(key)} has no effect on {files[0].path} and its like. Drop it."
                )
                break


def unknown_class_layers(subject: Subject) -> list[Diagnostic]:
    """Raise for a name in `--categorical` that no channel has, since that is a wrong call."""
    if not subject.is_new or "categorical" not in subject.request.rules:
        return []
    known = set()
    for field in subject.schema.images:
        holders = (case for case in subject.cases if field.name in case.fields)
        for source in (case.fields[field.name] for case in itertools.islice(holders, 1)):
            positions = (default_channel_name(source, at) for at in range(len(source.bands)))
            known |= {
                field.name,
                *field.channels,
                *positions,
                *(band.name for band in source.bands),
            }
    for name in (name for rules in subject.spec.fields.values() for name in rules.categorical):
        if name not in known:
            hint = suggestion(name, [c for field in subject.schema.images for c in field.channels])
            raise UsageError(f"No image has the channel {name!r} for --categorical. {hint}")
    return []
