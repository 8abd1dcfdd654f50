"""Where a source is: a path, a URL, or an array in memory."""

import enum
import urllib.parse
from dataclasses import dataclass
from typing import Any

ARRAY_PREFIX = "array://"
"""It begins the names that stand for the paths of arrays in memory."""


class PlaceKind(enum.Enum):
    PATH = "a file"
    URL = "a URL"
    ARRAY = "an array in memory"


@dataclass(frozen=True, eq=False)
class Place:
    kind: PlaceKind
    location: Any
    """The path or the URL as text, or the array."""
    name: str = ""
    """What an array is called in place of a path."""

    @classmethod
    def of(cls, given: Any) -> "Place":
        if not isinstance(given, str):
            return cls(PlaceKind.ARRAY, given)
        is_url = "://" in given and not given.startswith("/")  # GDAL's own paths begin with /vsi.
        return cls(PlaceKind.URL if is_url else PlaceKind.PATH, given)

    def __str__(self) -> str:
        """What a message calls it. A URL's password and signed query are left out."""
        if self.kind is PlaceKind.ARRAY:
            return self.name or f"The {type(self.location).__name__}"
        if self.kind is PlaceKind.PATH:
            return str(self.location)
        url = urllib.parse.urlsplit(self.location)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
