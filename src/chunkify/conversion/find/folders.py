"""Cases from loose files, folders and globs: one case a file."""

import os
from collections.abc import Iterator

from chunkify.conversion.find.findings import Findings
from chunkify.conversion.find.patterns import Pattern, visible
from chunkify.errors import UsageError
from chunkify.sources.formats.dicom.files import is_dicom
from chunkify.sources.formats.zarr import is_zarr
from chunkify.sources.readers import has_source_suffix, is_clutter, stem


def loose_cases(found: Findings, source: str) -> Iterator[tuple[str, str]]:
    pattern = Pattern.parse(source)
    if pattern.placeholders:
        raise UsageError(f"{source} has a placeholder. Give it as --image '{source}'.")
    for path, _ in pattern.matches():
        name = os.path.relpath(path, pattern.folder).replace(os.sep, "/")
        if os.path.isdir(path) and not (is_zarr(path) and visible(path)):
            yield from _folder_cases(found, path, "" if pattern.is_literal else f"{name}/")
        elif not is_clutter(os.path.basename(path)) or path.endswith(".hdr"):
            yield stem(name), path


def _folder_cases(found: Findings, folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    series = False
    for name in visible(folder):
        path = os.path.join(folder, name)
        if os.path.isdir(path) and is_zarr(path):
            if visible(path):  # Or else it is a chunkify store.
                yield prefix + stem(name), path
        elif os.path.isdir(path):
            if not os.path.realpath(folder + os.sep).startswith(
                os.path.realpath(path) + os.sep
            ) and not os.path.samefile(folder, path):
                yield from _folder_cases(found, path, f"{prefix}{name}/")
        elif has_source_suffix(name):
            yield prefix + stem(name), path
        elif not is_clutter(name) and not series:
            if series := is_dicom(path):
                found.searched.add(folder)
                yield prefix.rstrip("/") or os.path.basename(folder), folder
            elif name.upper() not in ("DICOMDIR", "DIRFILE"):
                found.notes.append(f"Passed over {path}. To convert it, name it or use a pattern.")
