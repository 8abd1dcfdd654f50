"""Ask a server, and ask again for as long as an outage may last."""

import errno
import os
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from chunkify.errors import without_secrets
from chunkify.network.connection import NOT_SENT, Request, connect
from chunkify.network.outages import Outage, is_missing, status_of


class Server:
    """A host or a bucket. A key that does not exist is a `FileNotFoundError`."""

    _has_answered = False  # It is pickled with a store, so that workers trust the address too.

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def ask(self, request: Request) -> Any:
        return self.ask_all([request])[0]

    def ask_all(self, requests: Sequence[Request]) -> list[Any]:
        answers: dict[int, Any] = {}
        outage = None
        while waiting := [number for number in range(len(requests)) if number not in answers]:
            answered_before = len(answers)
            failure = None
            replies = connect(self.url).send([requests[number] for number in waiting])
            for number, reply in zip(waiting, replies, strict=True):
                if not isinstance(reply, Exception):
                    if reply is not NOT_SENT:
                        answers[number] = reply
                elif status_of(reply) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    answers[number] = b""  # The file ends before the range begins.
                elif is_missing(reply) or isinstance(reply, FileExistsError):
                    self._has_answered = True
                    raise self._without_address(reply, requests[number].key)
                else:
                    failure = requests[number].key, reply
            if len(answers) > answered_before:
                self._has_answered = True
                outage = None
            if failure:
                outage = outage or Outage(self.url, self._has_answered)
                outage.wait_or_raise(*failure)
        return [answers[number] for number in range(len(requests))]

    def _without_address(self, error: Exception, key: str) -> OSError:
        """A new error without the URL's secrets, which the backend's error would print."""
        code = errno.EEXIST if isinstance(error, FileExistsError) else errno.ENOENT
        return OSError(code, os.strerror(code), without_secrets(f"{self.url}/{key}"))
