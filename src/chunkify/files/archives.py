"""The members of a zip archive."""

import zipfile
from typing import IO

from chunkify.errors import SourceError
from chunkify.files.entries import FOLDER, Entry

_ENCRYPTED = 1


class Archive:
    """An open zip archive. Threads may read its members at the same time."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise SourceError(f"{path} is no whole zip archive. Copy it again.") from error
        self.folders: dict[str, dict[str, Entry]] = {"": {}}
        """The entries in each folder. A member's version is its checksum."""
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._path = path
        for info in self._zip.infolist():
            self._add(info)

    def __del__(self) -> None:
        self._file.close()

    def entry(self, member: str) -> Entry | None:
        folder, _, name = member.rpartition("/")
        return self.folders.get(folder, {}).get(name) if member else FOLDER

    def open(self, member: str) -> IO[bytes]:
        """Open a member as a stream, whose checksum is verified when its end is read."""
        info = self._members[member]
        if info.flag_bits & _ENCRYPTED:
            raise SourceError(f"{self._path} is encrypted. Unpack it with its password first.")
        try:
            return self._zip.open(info)
        except NotImplementedError:
            raise SourceError(
                f"{self._path} is compressed by a method that Python cannot read. Unpack it first."
            ) from None

    def _add(self, info: zipfile.ZipInfo) -> None:
        """List a member under the name that unpacking would give it."""
        spelled = info.filename.replace("\\", "/")
        parts = [part for part in spelled.split("/") if part not in ("", ".", "..")]
        member = "/".join(parts)
        found = FOLDER if spelled.endswith("/") else Entry(info.file_size, info.CRC)
        # Appending to an archive repeats a name exactly, and the later member counts.
        is_appended = member in self._members and self._members[member].filename == info.filename
        self._members[member] = info
        while member:
            member, _, name = member.rpartition("/")
            siblings = self.folders.setdefault(member, {})
            if siblings.get(name, found) != found and not is_appended:
                raise SourceError(
                    f"{self._path} has two members that unpack to {'/'.join(parts)}. Make the "
                    "archive again with one of them."
                )
            siblings[name], found = found, FOLDER
