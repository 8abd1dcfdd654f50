"""Tell transient failures of a request from permanent ones, and wait out the transient ones."""

import http.client
import math
import random
import re
import socket
import time
from collections.abc import Iterator
from http import HTTPStatus

from chunkify.errors import StoreError, warn
from chunkify.runtime.threads import pause

PATIENCE_SECONDS = 65.0
_NO_SUCH_HOST_SECONDS = 5.0  # An address that has never answered is most likely mistyped.
_QUIET_SECONDS = 1.0  # A shorter outage is not worth a warning.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0
_TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.CONFLICT,
    HTTPStatus.TOO_MANY_REQUESTS,
)
_PERMANENT_ERRORS = (
    *(PermissionError, NotADirectoryError, IsADirectoryError),
    *(NotImplementedError, TypeError, KeyError),
    ValueError,  # Such as a bad certificate, or a bad URL.
)
_CREDENTIAL_ERRORS = re.compile("Credential|Authentication|RefreshError")
"""In the names of what the clouds' libraries raise when they cannot sign a request."""

_warned_at: dict[str, float] = {}
_jitter = random.SystemRandom()  # The user's seeded generator is left alone.


class RefusedError(StoreError):
    """A request that would fail again."""

    status: int | None = None


class Outage:
    """Tracks the failures of one caller since its last answer. Create it at the first one."""

    def __init__(self, url: str, has_answered: bool) -> None:
        self._url, self._has_answered = url, has_answered
        self._began = self._tried = time.monotonic()
        self._pause = _FIRST_PAUSE

    def wait_or_raise(self, key: str, error: Exception) -> None:
        """Wait until the next try, or give up. `error` may hold secrets, so it is not chained."""
        cause = _describe(error)
        if not _is_transient(error):
            refusal = RefusedError(
                f"Cannot reach {self._url}/{key}: {cause}. Check the address and the credentials"
                + (
                    ", and note that HTTP can only be read."
                    if self._url.startswith("http")
                    else "."
                )
            )
            refusal.status = status_of(error)
            raise refusal
        is_unreachable = _is_caused_by(error, ConnectionRefusedError, socket.gaierror)
        is_unknown = is_unreachable and not self._has_answered
        patience = _NO_SUCH_HOST_SECONDS if is_unknown else PATIENCE_SECONDS
        lasted = time.monotonic() - self._began
        if self._tried - self._began >= patience:
            raise StoreError(
                f"Cannot reach {self._url}/{key} after {lasted:.0f} s of trying ({cause}), so "
                "check the address, the server and the network, and then run this again."
            )
        if (lasted >= _QUIET_SECONDS or _is_caused_by(error, TimeoutError)) and not is_unknown:
            self._warn_once(cause)
        pause(self._pause * _jitter.uniform(0.5, 1))  # Ranks should not all return at once.
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._tried = time.monotonic()

    def _warn_once(self, cause: str) -> None:
        """Warn of an outage once, however many threads meet it."""
        now = time.monotonic()
        before = _warned_at.get(self._url, -math.inf)
        _warned_at[self._url] = now
        if now - before > PATIENCE_SECONDS:
            warn(f"{self._url} is not answering ({cause}). Trying again for about a minute.")


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an exception of aiohttp, botocore, Azure's library or gcsfs."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for name in ("status", "status_code", "code"):
            status = getattr(cause, name, None)
            if isinstance(status, int) and status in http.client.responses:
                return status
        if type(cause) is OSError and str(cause).startswith("Forbidden"):  # As gcsfs says it.
            return HTTPStatus.FORBIDDEN
    return None


def is_missing(error: BaseException) -> bool:
    """Whether a file truly is missing. fsspec's HTTP backend calls other failures that too."""
    if not isinstance(error, FileNotFoundError):
        return False
    if (status := status_of(error)) is not None:
        return status == HTTPStatus.NOT_FOUND
    return not _is_from_network(error)


def _is_transient(error: BaseException) -> bool:
    if _is_caused_by(error, TimeoutError):
        return True
    if (status := status_of(error)) is not None:
        return status in _TRANSIENT_STATUSES or (
            status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED
        )
    lacks_credentials = any(
        _CREDENTIAL_ERRORS.search(type(cause).__name__) for cause in _causes(error)
    )
    return not (lacks_credentials or _is_caused_by(error, *_PERMANENT_ERRORS))


def _describe(error: BaseException) -> str:
    if _is_caused_by(error, TimeoutError):
        return "the request timed out"
    if (status := status_of(error)) is not None:
        answers = (getattr(cause, "response", None) for cause in _causes(error))
        codes = [answer["Error"].get("Code") for answer in answers if isinstance(answer, dict)]
        name = next((code for code in codes if code and not code.isdigit()), None)  # S3 has one.
        return f"status {status}, {name or http.client.responses.get(status, 'unknown')}"
    shown = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    return str(shown).rstrip(".") or type(shown).__name__


def _is_from_network(error: BaseException) -> bool:
    return _is_caused_by(error, TimeoutError) or any(
        type(cause).__module__.startswith("aiohttp") for cause in _causes(error)
    )


def _is_caused_by(error: BaseException, *kinds: type[BaseException]) -> bool:
    return any(isinstance(cause, kinds) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # botocore keeps the cause among its message's arguments.
        kept = getattr(error, "kwargs", {}).get("error")
        error = error.__cause__ or (kept if isinstance(kept, BaseException) else None)
