"""The names of input files. A URL's name has no secret in it, so it can be stored and shown.

The full URL, its "address", stays in this process's memory for one run, and is used for requests.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, unquote

from chunkify.errors import SourceError, UsageError

ARRAY_PREFIX = "array://"
"""The prefix of the pseudo-paths that name arrays in memory."""

_URL = re.compile(
    r"(?P<scheme>[\w+.:-]+://)(?:(?P<user>[^/]*)@)?(?P<host>[^/?]*)(?P<path>.*)", re.S
)
_MEMBER = re.compile(r"zip://(?P<member>.*?)::(?P<archive>.+)", re.S)
_CREDENTIAL = re.compile(
    r"x-(amz|goog)-.*|(aws)?accesskeyid|googleaccessid|expires|sig(nature)?|policy|key-pair-id"
    r"|(access|auth|private)[_-]?token|api[_-]?key|password|secret",
    re.IGNORECASE,
)
"""Parts of a query that only grant access. `token` and `key` are not: they may name a file."""
_AZURE_SIGNED = re.compile(r"s(v|s|rt|p|e|t|pr|r|i|ip|dd|es|k\w+|\w?uoid|cid)")
_DIGEST = "query-"
"""If a query selects the file, the name's user part is this prefix and a digest of the query."""
_addresses: dict[str, str] = {}
"""The full URL of each name. A name that ends in / maps to the URL of a file in that folder."""


def is_url(path: str) -> bool:
    """Whether a path is a URL. GDAL's virtual paths, which begin with /vsi, are not."""
    return "://" in path and not path.startswith(("/", ARRAY_PREFIX))


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def name_of(given: str, folder: str = "") -> str:
    """Turn a user's path or URL into its name. A relative path starts from `folder`."""
    if chained := _MEMBER.fullmatch(given):
        archive = name_of(chained["archive"], folder)
        if not archive.lower().endswith(".zip"):
            raise UsageError(f"{archive} is given as an archive, so its name must end in .zip.")
        return join(archive, chained["member"].lstrip("/"))
    given = given.removeprefix("file://")
    if is_url(given):
        return _remember(given)
    return given if given.startswith(ARRAY_PREFIX) else join(folder, given)


def with_slashes(path: str, folder: str = "") -> str:
    """Turn Windows backslashes into slashes, unless a file really has a backslash in its name."""
    is_there = "\\" not in path or os.path.lexists(os.path.join(folder, path))
    return path if is_there else path.replace("\\", "/")


def join(folder: str, name: str) -> str:
    if not is_url(folder) or os.path.isabs(name):
        return os.path.normpath(os.path.join(folder, name))
    server, key = split(folder)
    return server + posixpath.normpath(f"/{posixpath.join(key, name)}").rstrip("/")


def split(url: str) -> tuple[str, str]:
    """Split a URL into its server and the key on that server."""
    scheme, _, rest = url.partition("://")
    host, _, key = rest.partition("/")
    return f"{scheme}://{host}", key


def address_of(name: str) -> str:
    """Return the full URL for a name. An unknown name gets the secrets of its neighbours."""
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
    if f"://{_DIGEST}" in server:
        raise SourceError(
            f"{name} was given with a query, which a store does not keep. Run the convert command "
            "with the whole URL again."
        )
    return f"{server}/{quote(key) if is_http(name) else key}{query}"


def _public_name(url: str) -> str:
    """Strip a URL of its secrets. The part of a query that selects the file becomes a digest."""
    pairs = [pair for pair in _query(url).split("&") if pair]
    keys = [pair.partition("=")[0] for pair in pairs]
    selectors = [
        pair
        for pair, key in zip(pairs, keys, strict=True)
        if not _CREDENTIAL.fullmatch(key) and not ("sig" in keys and _AZURE_SIGNED.fullmatch(key))
    ]
    return _stripped(url, "&".join(selectors))


def is_whole(name: str) -> bool:
    """Whether a name alone reaches its file, because no secret was stripped from it."""
    return not (is_url(name) and _has_secrets(_addresses.get(name, name)))


def secrets_for(names: Iterable[str]) -> dict[str, str]:
    """Return the full URLs that another process must `learn` before it reads these files."""
    return {name: address_of(name) for name in filter(is_url, names)} if _addresses else {}


def learn(secrets: Mapping[str, str]) -> None:
    """Record the full URLs of some names, and use their secrets for their folders too."""
    for name, address in secrets.items():
        _addresses[name] = _addresses[_fixed_folder(name)] = address


def forget_secrets() -> None:
    _addresses.clear()


def _remember(url: str) -> str:
    """Record a URL so that `address_of` can find it, and return its name."""
    url = url.partition("#")[0] if is_http(url) else url
    name = _public_name(url)
    if f"://{_DIGEST}" in split(url)[0]:
        return name
    if not _has_secrets(url):
        if is_http(url):  # Its spelling may matter, as that of %2F does.
            _addresses.setdefault(name, url)
            _addresses.setdefault(_fixed_folder(name), url)
        return name
    earlier = _addresses.get(name, url)
    if earlier != url and _has_secrets(earlier):  # What looks like a secret may choose the file.
        name = _stripped(url, url)
    learn({name: url})
    return name


def _has_secrets(url: str) -> bool:
    return bool(_query(url)) or split(_stripped(url, ""))[0] != split(url)[0]


def _fixed_folder(name: str) -> str:
    """Return the folder of a file, or the deepest folder before a pattern's first wildcard."""
    return re.split(r"[{*]", name)[0].rpartition("/")[0] + "/"


def _query(url: str) -> str:
    return url.partition("#")[0].partition("?")[2] if is_http(url) else ""


def _stripped(url: str, selector: str) -> str:
    """Remove a URL's password and query. A digest of `selector`, if any, becomes its user."""
    found = _URL.fullmatch(url)
    if found is None:
        return url
    user, path = found["user"] or "", found["path"]
    if is_http(url):
        path = unquote(re.split(r"[?#]", path)[0])
    if selector:
        user = _DIGEST + hashlib.sha256(selector.encode()).hexdigest()[:12]
    elif ":" in user or (is_http(url) and not user.startswith(_DIGEST)):
        user = ""
    prefix = f"{user}@" if user else ""
    return f"{found['scheme']}{prefix}{found['host']}{path}".rstrip("/")
