"""Cases from loose files, folders and globs: one case a file."""

import os
from collections.abc import Iterator

from chunkify.conversion.find.findings import Search
from chunkify.conversion.find.patterns import Pattern, visible
from chunkify.errors import UsageError
from chunkify.files import access
from chunkify.files.urls import join
from chunkify.sources.formats.dicom.files import is_dicom
from chunkify.sources.formats.zarr import is_zarr
from chunkify.sources.readers import has_source_suffix, is_clutter, stem


def loose_cases(search: Search, source: str) -> Iterator[tuple[str, str]]:
    pattern = Pattern.parse(source)
    if pattern.placeholders:
        raise UsageError(f"{source} has a placeholder. Give it as --image '{source}'.")
    for path, _ in pattern.matches():
        name = path.removeprefix(pattern.folder).replace(os.sep, "/").lstrip("/")
        if access.is_folder(path) and not (is_zarr(path) and visible(path)):
            name = name[: -len(".zip")] if access.is_archive(path) else name
            yield from _folder_cases(search, path, "" if pattern.is_literal else f"{name}/")
        elif not is_clutter(os.path.basename(path)) or path.endswith(".hdr"):
            yield stem(name), path


def _folder_cases(search: Search, folder: str, prefix: str) -> Iterator[tuple[str, str]]:
    has_series = has_unknown_files = False
    is_folder = access.listing(folder)
    access.list_ahead(join(folder, name) for name in visible(folder) if is_folder[name])
    for name in visible(folder):
        path = join(folder, name)
        if is_folder[name] and is_zarr(path):
            if visible(path):  # Or else it is a chunkify store.
                yield prefix + stem(name), path
        elif is_folder[name]:
            if not access.leads_back(path):
                yield from _folder_cases(search, path, f"{prefix}{name}/")
        elif has_source_suffix(name):
            yield prefix + stem(name), path
        elif not is_clutter(name) and not has_series:
            if has_series := is_dicom(path):
                search.searched.add(folder)
                yield prefix.rstrip("/") or os.path.basename(folder).removesuffix(".zip"), folder
            elif name.upper() not in ("DICOMDIR", "DIRFILE"):
                has_unknown_files = True
                search.note(f"Passed over {path}. To convert it, name it or use a pattern.")
    if has_unknown_files and not has_series:  # They may be the damaged slices of a stored case.
        search.passed_over.add(folder)
