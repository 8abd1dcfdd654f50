"""Lock a store, so that only one whole run writes it at a time."""

import contextlib
import errno
import json
import os
import socket
import threading
import time
from collections.abc import Iterator

from chunkify.errors import StoreError
from chunkify.runtime.threads import until
from chunkify.store.format.units import PRIVATE
from chunkify.store.storage.base import Storage, read_optional, write
from chunkify.store.storage.local import LocalStorage

_LEASE = f"{PRIVATE}/lease"
_LEASE_SECONDS = 120
_RELEASE_SECONDS = 3
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL


class BusyError(StoreError):
    """Another run holds the store."""


@contextlib.contextmanager
def exclusive(storage: Storage) -> Iterator[None]:
    """Lock the store: by a file lock where the file system has them, and else by a lease."""
    with contextlib.ExitStack() as stack:
        if not (isinstance(storage, LocalStorage) and _lock_file(storage, stack)):
            stack.enter_context(_lease(storage))
        yield


def _busy(storage: Storage, advice: str = "") -> BusyError:
    return BusyError(
        f"Another run is writing {storage.url}. Wait for it to end, or share the work with "
        f"--part or part=.{advice}"
    )


def _lock_file(storage: LocalStorage, stack: contextlib.ExitStack) -> bool:
    """Take a lock that the system drops when the process dies. False if it has none."""
    import filelock

    lock = filelock.FileLock(storage.scratch().parent / "lock", preserve_lock_file=True)
    try:
        stack.enter_context(lock.acquire(timeout=0))
    except filelock.Timeout:
        raise _busy(storage) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return False
    return True


@contextlib.contextmanager
def _lease(storage: Storage) -> Iterator[None]:
    def stamp() -> bytes:
        return json.dumps([socket.gethostname(), os.getpid(), time.time()]).encode()

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 6):
            # The next renewal may get through.
            with contextlib.suppress(OSError, StoreError), until(released):
                write(storage, _LEASE, stamp())

    held = read_optional(storage, _LEASE)
    if held == b"":  # Another run may have made the file, and be about to write it.
        time.sleep(1)
        held = read_optional(storage, _LEASE)
    if held is not None and _is_abandoned(held):
        storage.delete(_LEASE)
    try:
        storage.claim(_LEASE, stamp())
    except FileExistsError:
        raise _busy(storage, f" If it was killed, try again in {_LEASE_SECONDS} s.") from None
    released = threading.Event()
    renewer = threading.Thread(target=renew, name="chunkify-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        _release_lease(storage)


def _release_lease(storage: Storage) -> None:
    """Delete the lease, but do not wait out an outage for that: it also expires by itself."""
    given_up = threading.Event()
    timer = threading.Timer(_RELEASE_SECONDS, given_up.set)
    timer.start()
    try:
        with until(given_up):
            storage.delete(_LEASE)
    finally:
        timer.cancel()


def _is_abandoned(lease: bytes) -> bool:
    import psutil

    try:
        host, process, renewed = json.loads(lease)
    except ValueError:
        return True
    dead = host == socket.gethostname() and not psutil.pid_exists(process)
    return dead or time.time() - renewed > _LEASE_SECONDS
