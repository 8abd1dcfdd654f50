"""The members of a zip archive."""

import zipfile
from typing import IO

from chunkify.errors import SourceError
from chunkify.files.entries import FOLDER, Entry


class Archive:
    """Threads may read its members at the same time."""

    def __init__(self, path: str, file: IO[bytes]) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile as error:
            raise SourceError(f"{path} is no whole zip archive. Copy it again.") from error
        self.folders: dict[str, dict[str, Entry]] = {"": {}}
        """The entries in each folder. A member's version is its checksum."""
        self._members: dict[str, zipfile.ZipInfo] = {}
        for info in self._zip.infolist():
            name = info.filename.replace("\\", "/").removeprefix("./").strip("/")
            self._members[name] = info
            self._add(name, FOLDER if info.is_dir() else Entry(info.file_size, info.CRC))

    def __del__(self) -> None:
        self._file.close()

    def entry(self, member: str) -> Entry | None:
        folder, _, name = member.rpartition("/")
        return self.folders.get(folder, {}).get(name) if member else FOLDER

    def open(self, member: str) -> IO[bytes]:
        """A stream, whose checksum is compared at its end."""
        return self._zip.open(self._members[member])

    def _add(self, member: str, found: Entry) -> None:
        while member:
            member, _, name = member.rpartition("/")
            self.folders.setdefault(member, {})[name], found = found, FOLDER
