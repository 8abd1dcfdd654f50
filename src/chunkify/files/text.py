"""Read text files in the encodings that editors and spreadsheets save."""

import json
import os
import sys
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from typing import Any

from chunkify.errors import SourceError, advice_for
from chunkify.files import access
from chunkify.files.urls import is_url, name_of
from chunkify.runtime.sizes import MIB

Note = Callable[[str], None]
"""A callback for a remark to the user that is milder than a warning."""


def print_note(note: str) -> None:
    print(note, file=sys.stderr)


def given_name(path: str | os.PathLike[str]) -> str:
    """Return a user's URL without its secrets. A path stays as it was typed, for messages."""
    text = os.fspath(path)
    return name_of(text) if is_url(text) else text


def read_text(path: str, note: Note = print_note) -> str:
    """Read a file in UTF-8, UTF-16 or Windows-1252, without its byte order mark."""
    import ftfy

    not_text = SourceError(
        f"{path} is not a text file. Save it as text (CSV for a table) in UTF-8."
    )
    try:
        text, encoding = ftfy.guess_bytes(b"".join(_blocks(path)))
    except OSError as error:
        advice = advice_for(error, "Check the path.")
        raise SourceError(f"Cannot read {path}: {error.strerror}. {advice}") from error
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    if not encoding.startswith("utf"):
        note(
            f"{path} is not Unicode, and was read as {encoding.removeprefix('sloppy-')}. If its "
            "accents look wrong, save it as UTF-8."
        )
    return text.removeprefix("\ufeff").rstrip("\x1a")  # DOS programs end a file with Ctrl-Z.


def _blocks(path: str) -> Iterator[bytes]:
    """Yield a file's bytes in blocks. Raise UnicodeError at the first sign that it is binary."""
    with access.open_file(path) as file:
        block = file.read(MIB)
        zeros = b"\0\0\0" if block.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else b"\0"
        while block:
            if zeros in block:
                raise UnicodeError
            yield block
            block = file.read(MIB)


def read_json(path: str, note: Note) -> Any:
    try:
        return json.loads(read_text(path, note))
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{path} is not valid JSON: {error}. Correct it there.") from None
