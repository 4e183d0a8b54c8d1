"""Writes results into directories that may also hold the user's files.

A manifest records each written file's digest. A file is replaced or deleted only if it still has that digest.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from nnunet_mlm.errors import InputError, format_list
from nnunet_mlm.io.files import STAGING_PREFIX, compute_digest, read_json, write_json
from nnunet_mlm.migrations.outputs import find_unlisted_outputs

MANIFEST_NAME = ".nnunet-mlm-outputs.json"
_MAX_LISTED_PATHS = 5


class OutputDirectory:
    """A directory and its manifest. All names are POSIX paths relative to it, of files or of subdirectories."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Give a directory as --out.")
        self.path, self.manifest_path = path, path / MANIFEST_NAME

    def check_writable(self, names: Iterable[str], *, overwrite: bool) -> None:
        """Raise `InputError` if a file in `names` exists, unless it matches the manifest and `overwrite` is set."""
        names = list(names)
        parents = [parent for name in names for parent in self._list_parents(name)]
        if non_directories := list(filter(_is_non_directory, parents)):
            raise InputError(f"{non_directories[0]} is not a directory. Move it, or choose another --out.")
        manifest = self._read_manifest()
        existing = [name for name in names if (self.path / name).exists(follow_symlinks=False)]
        if unowned := [str(self.path / name) for name in existing if not self._is_owned(name, manifest)]:
            raise InputError(
                f"{format_list(unowned, _MAX_LISTED_PATHS)}: nnunet-mlm did not write it, or it was changed "
                "since, so it is never replaced. Move or delete it, or choose another --out."
            )
        if existing and not overwrite:
            raise InputError(f"{self.path / existing[0]} exists. Choose another --out, or add --overwrite.")

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty directory. If the block succeeds, its files move to the same relative paths in this one."""
        self.path.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=STAGING_PREFIX, dir=self.path) as temporary:
            staging = Path(temporary)
            yield staging
            paths = sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: (len(path.parts), path))
            digests = {path.relative_to(staging).as_posix(): compute_digest([path]) for path in paths}
            self.check_writable(digests, overwrite=True)
            # Both versions are recorded while the files move, so that either matches after an interruption.
            manifest = self._read_manifest()
            pending = {name: [*manifest.get(name, []), digest] for name, digest in digests.items()}
            self._write_manifest(manifest | pending)
            for entry in list(staging.iterdir()):
                if not (self.path / entry.name).exists():
                    entry.rename(self.path / entry.name)  # Atomic for a whole subdirectory.
            for path in filter(Path.exists, paths):
                destination = self.path / path.relative_to(staging)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, destination)
            self._write_manifest(manifest | {name: [digest] for name, digest in digests.items()})

    def list_recorded_files(self, names: Iterable[str]) -> list[str]:
        """List the manifest's files that are in `names`, or in a subdirectory in `names`."""
        roots = list(names)
        return [name for name in self._read_manifest() if any(map(PurePosixPath(name).is_relative_to, roots))]

    def remove_owned_files(self, names: Iterable[str]) -> None:
        """Delete the unmodified recorded files under `names`, deepest first, and the emptied subdirectories."""
        manifest = self._read_manifest()
        for name in sorted(self.list_recorded_files(names), key=lambda name: -name.count("/")):
            if self._is_owned(name, manifest):
                (self.path / name).unlink()
                _remove_empty_directories(self._list_parents(name))
                del manifest[name]
        if self.manifest_path.exists():
            self._write_manifest(manifest)

    def create_missing_manifest(self, subdirectories: Iterable[str]) -> None:
        """Record the results in `subdirectories` of an adaptation that the caller has verified as this package's."""
        if not self.manifest_path.exists():
            paths = find_unlisted_outputs(self.path, subdirectories)
            self._write_manifest({path.relative_to(self.path).as_posix(): [compute_digest([path])] for path in paths})

    def _list_parents(self, name: str) -> list[Path]:
        return [self.path / parent for parent in PurePosixPath(name).parents[:-1]]

    def _is_owned(self, name: str, manifest: dict[str, list[str]]) -> bool:
        path = self.path / name
        is_regular_file = path.is_file() and not path.is_symlink()
        return name in manifest and is_regular_file and compute_digest([path]) in manifest[name]

    def _read_manifest(self) -> dict[str, list[str]]:
        if not self.manifest_path.exists():
            return {}
        content = read_json(self.manifest_path)
        files = content.get("files") if isinstance(content, dict) else None
        if not isinstance(files, dict) or not all(
            isinstance(digests, list) and not re.search(r"^/|(^|/)\.\.(/|$)", name) for name, digests in files.items()
        ):
            raise InputError(f"{self.manifest_path} is damaged. Delete it, or choose another --out.")
        return files

    def _write_manifest(self, files: dict[str, list[str]]) -> None:
        write_json(self.manifest_path, {"version": 1, "files": files})


def remove_matching_files(directory: Path, patterns: Iterable[str]) -> None:
    """Delete intermediate files by glob pattern, and then the empty directories in and including `directory`."""
    for path in [path for pattern in patterns for path in directory.glob(pattern)]:
        if path.is_file():
            path.unlink()
    _remove_empty_directories([*sorted(directory.rglob("*"), reverse=True), directory])


def _remove_empty_directories(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.rmdir()


def _is_non_directory(path: Path) -> bool:
    return path.exists(follow_symlinks=False) and not path.is_dir()
