"""Atomic writes, locks, JSON and content digests."""

import errno
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, SoftFileLease, Timeout

from nnunet_mlm.config.parsing import read_json as read_json  # Re-exported beside `write_json`.
from nnunet_mlm.errors import InputError

LOCK_NAME, LEASE_NAME = ".nnunet-mlm.lock", ".nnunet-mlm.lease"
STAGING_PREFIX = ".nnunet-mlm-partial-"
LEASE_SECONDS = 60.0
_LEASE_TIMEOUT_FACTOR = 1.5
_NO_FLOCK_ERRORS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def remove_path(path: Path) -> None:
    """Delete `path` if it exists. A directory is renamed first, so an interruption leaves no partial one at `path`."""
    trash_path = path.with_name(f"{STAGING_PREFIX}removed-{path.name}")
    shutil.rmtree(trash_path, ignore_errors=True)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(trash_path))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path. The file or directory written there replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = path.with_name(f"{STAGING_PREFIX}{path.name}")
    remove_path(staging)
    try:
        yield staging
        staging.replace(path)
    finally:
        remove_path(staging)


@contextmanager
def merge_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, whose files then replace those of the same name in `directory`. Other files stay."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=STAGING_PREFIX, dir=directory.parent) as staging:
        yield Path(staging)
        for path in list(filter(Path.is_file, Path(staging).rglob("*"))):
            destination = directory / path.relative_to(staging)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, destination)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Keep other runs out of `directory`, and delete the partial files that a killed run left there.

    The system frees the lock when its process ends. On a file system without `flock` the lock is a lease that a
    thread renews, which a run on any host takes over after `LEASE_SECONDS` without renewal.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock: AbstractContextManager[object]
    try:
        try:
            lock = FileLock(directory / LOCK_NAME, fallback_to_soft=False).acquire(blocking=False)
        except OSError as error:
            if error.errno not in _NO_FLOCK_ERRORS:
                raise
            lease = SoftFileLease(directory / LEASE_NAME, lease_duration=LEASE_SECONDS)
            lock = lease.acquire(timeout=_LEASE_TIMEOUT_FACTOR * LEASE_SECONDS)
    except Timeout:
        raise InputError(f"Another run is using {directory}. Wait for it to end, or stop it.") from None
    with lock:
        for path in directory.glob(f"{STAGING_PREFIX}*"):
            remove_path(path)
        yield


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically, as indented JSON."""
    with write_atomically(path) as staging:
        staging.write_text(json.dumps(content, indent=2))


def compute_digest(paths: Iterable[Path], settings: Any = None) -> str:
    """Return the hexadecimal SHA-256 digest of the JSON-serializable `settings` and the files' contents, in order."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
