"""The list of the checks that run before anything is written."""

from dataclasses import replace

from chunkify.conversion.checks import cases, options, pictures
from chunkify.conversion.checks.subject import Subject
from chunkify.conversion.diagnostics import Diagnostic, spoiled

_OF_FORM = cases.other_channels, cases.other_kinds
"""The other checks see only the cases that pass these."""
_OF_MEANING = (
    options.unused_options,
    options.unknown_class_layers,
    cases.mixed_grids,
    cases.mixed_windows,
    cases.palettes_among_images,
    cases.unlike_images,
    pictures.turned_pictures,
    pictures.stray_shapes,
    pictures.lossy_labels,
    pictures.mixed_depths,
    pictures.mixed_palettes,
    pictures.blended_classes,
)


def check(subject: Subject) -> list[Diagnostic]:
    diagnostics = [found for run in _OF_FORM for found in run(subject)]
    bad = spoiled(diagnostics)
    subject = replace(subject, cases=[case for case in subject.cases if case.name not in bad])
    return diagnostics + [found for run in _OF_MEANING if subject.cases for found in run(subject)]
