"""The list of the checks that run before anything is written."""

from dataclasses import replace

from chunkify.conversion.checks import (
    cases,
    classes,
    label_values,
    layers,
    options,
    pictures,
    placement,
)
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, spoiled

_FORM_CHECKS = cases.other_channels, cases.other_kinds
"""The other checks see only the cases that pass these."""
_MEANING_CHECKS = (
    options.unused_options,
    options.unknown_class_layers,
    cases.mixed_spacing,
    cases.mixed_windows,
    cases.mixed_units,
    cases.unlike_images,
    cases.untagged_nodata,
    cases.ambiguous_files,
    classes.missing_classes,
    classes.unmatched_masks,
    pictures.turned_pictures,
    pictures.lossy_labels,
    pictures.mixed_depths,
    pictures.mixed_palettes,
    placement.stray_shapes,
    placement.moved_labels,
    label_values.sampled_classes,
    layers.blended_classes,
)


def check(subject: Subject) -> list[Diagnostic]:
    diagnostics = [found for run in _FORM_CHECKS for found in run(subject)]
    bad = spoiled(diagnostics)
    sound = [case for case in subject.cases if case.name not in bad]
    fresh = [case for case in subject.fresh if case.name not in bad]
    subject = replace(subject, cases=sound, fresh=fresh)
    return diagnostics + [
        found for run in _MEANING_CHECKS if subject.cases for found in run(subject)
    ]
