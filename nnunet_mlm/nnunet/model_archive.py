"""Opens a model that is still in the zip of `nnUNetv2_export_model_to_zip`."""

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from nnunet_mlm.errors import InputError, format_list
from nnunet_mlm.nnunet.paths import DUPLICATE_FOLD_MARKER
from nnunet_mlm.nnunet.source_model import SourceModel

_MEMBER_PATTERNS = (
    "*.json",
    "fold_*/checkpoint_final.pth",
    "fold_*/checkpoint_best.pth",
    "postprocessing.pkl",
    DUPLICATE_FOLD_MARKER,
)
MAX_EXTRACTED_BYTES = 2**35


@contextmanager
def open_source(path: Path, fold: int | str | None = None) -> Iterator[SourceModel]:
    """Load a model directory, or a zip that holds one. A zip's files exist only within the context."""
    if not path.is_file():
        yield SourceModel.load(path, fold)
        return
    with TemporaryDirectory(prefix="nnunet-mlm-") as temporary:
        # Under the zip's name, so that error messages name it.
        yield SourceModel.load(_extract_model(path, Path(temporary) / path.name), fold)


def _extract_model(path: Path, directory: Path) -> Path:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [
                member
                for member in archive.infolist()
                if any(map(PurePosixPath(member.filename).match, _MEMBER_PATTERNS))
                and not PurePosixPath(member.filename).name.startswith(".")
            ]
            limit = min(MAX_EXTRACTED_BYTES, shutil.disk_usage(directory.parent).free)
            if (size := sum(member.file_size for member in members)) > limit:
                raise InputError(f"{path} expands to {size:,} bytes, over the limit of {limit:,}. Unzip it yourself.")
            archive.extractall(directory, members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is not a readable zip file ({error}). Give a model's directory, or copy its zip again."
        ) from None
    models = sorted({checkpoint.parents[1] for checkpoint in directory.glob("**/fold_*/checkpoint_*.pth")})
    if not models:
        raise InputError(f"{path} holds no fold_*/checkpoint_final.pth. Give the zip of an nnU-Net v2 model.")
    if len(models) > 1:
        names = format_list([model.relative_to(directory) for model in models])
        raise InputError(f"{path} holds several models: {names}. Unzip it, and give the directory of one.")
    return models[0]
