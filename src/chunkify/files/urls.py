"""The names of input files. A URL's name has no secret in it, so it can be stored and shown.

Passwords and queries stay in this process's memory, and are put back for each request.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from chunkify.errors import UsageError

ARRAY_PREFIX = "array://"
"""It begins the names that stand for the paths of arrays in memory."""

_URL = re.compile(
    r"(?P<scheme>[\w+.:-]+://)(?:(?P<user>[^/]*)@)?(?P<host>[^/?]*)(?P<path>.*)", re.S
)
_MEMBER = re.compile(r"zip://(?P<member>.*?)::(?P<archive>.+)", re.S)
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|.*(token|key|sig|secret|auth|pass|credential|expir|policy|accessid).*"
    r"|s(v|s|rt|p|e|t|pr|r|i|ip|k\w+)",  # Those of Azure.
    re.IGNORECASE,
)
_addresses: dict[str, str] = {}
"""What was given for a name, or for the latest file in a folder of that name."""


def is_url(path: str) -> bool:
    """GDAL's own paths, which begin with /vsi, are none."""
    return "://" in path and not path.startswith(("/", ARRAY_PREFIX))


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def name_of(given: str, folder: str = "") -> str:
    """The name of a path or a URL as a user wrote it. A relative one starts from `folder`."""
    if chained := _MEMBER.fullmatch(given):
        archive = name_of(chained["archive"], folder)
        if not archive.lower().endswith(".zip"):
            raise UsageError(f"{archive} is given as an archive, so its name must end in .zip.")
        return join(archive, chained["member"].lstrip("/"))
    given = given.removeprefix("file://")
    if is_url(given):
        return _without_secrets(given)
    return given if given.startswith(ARRAY_PREFIX) else join(folder, given)


def join(folder: str, name: str) -> str:
    if not is_url(folder) or os.path.isabs(name):
        return os.path.normpath(os.path.join(folder, name))
    server, key = split(folder)
    return server + posixpath.normpath(f"/{posixpath.join(key, name)}").rstrip("/")


def split(url: str) -> tuple[str, str]:
    """The server, and the key on it."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}", key


def address_of(name: str) -> str:
    """The URL to ask for. A file that was not given gets the secrets of its neighbours."""
    if name in _addresses:
        return _addresses[name]
    server, key = split(name)
    query, folder = "", name
    while "://" in folder:
        if neighbour := _addresses.get(folder + "/") or _addresses.get(folder):
            server = split(neighbour)[0]
            query = "".join(neighbour.partition("?")[1:]) if is_http(name) else ""
            break
        folder = folder.rpartition("/")[0]
    return f"{server}/{quote(key) if is_http(name) else key}{query}"


def secrets_for(names: Iterable[str]) -> dict[str, str]:
    """What another process needs to `learn` before it reads these files."""
    return {name: address_of(name) for name in filter(is_url, names)} if _addresses else {}


def learn(secrets: Mapping[str, str]) -> None:
    for name, address in secrets.items():
        _addresses[name] = _addresses[name.rpartition("/")[0] + "/"] = address


def _without_secrets(url: str) -> str:
    found = _URL.fullmatch(url)
    if found is None:
        return url
    user, path, query = found["user"] or "", found["path"], ""
    if is_http(url):
        path, _, query = path.partition("#")[0].partition("?")
        path = unquote(path)
    # A query may also say which file is meant. A digest of that part keeps such files apart.
    choosing = [pair for pair in query.split("&") if not _SIGNING.fullmatch(pair.partition("=")[0])]
    shown_user = "" if is_http(url) or ":" in user else user
    if any(choosing):
        shown_user = "query-" + hashlib.sha256("&".join(choosing).encode()).hexdigest()[:12]
    name = f"{found['scheme']}{shown_user and shown_user + '@'}{found['host']}{path}".rstrip("/")
    if (query or user != shown_user) and not user.startswith("query-"):
        learn({name: url})
    return name
