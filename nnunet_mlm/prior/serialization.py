"""The prior's file format: one safetensors file, with the metadata in its header. It contains no executable code."""

from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from nnunet_mlm.config.parsing import parse_json
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import write_atomically
from nnunet_mlm.migrations.priors import migrate_prior_metadata
from nnunet_mlm.prior.base import TrainablePrior
from nnunet_mlm.prior.denoising import DenoisingPrior
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.prior.mlm import MLMPrior

FORMAT_VERSION = 3
_METADATA_KEY_PREFIX = "nnunet-mlm-prior/"
PRIOR_FILE_NAME = "prior.safetensors"
_FIELD_RANGE_MM = (0.1, 100_000)
_MAX_FIELD_ASPECT_RATIO = 10_000

_PRIOR_CLASSES: dict[str, type[MLMPrior | DenoisingPrior]] = {"inpainter": MLMPrior, "repairer": DenoisingPrior}


def get_prior_class(metadata: PriorMetadata) -> type[MLMPrior | DenoisingPrior]:
    """Return the implementation that the metadata's `kind` names."""
    return _PRIOR_CLASSES[metadata.config.kind]


def build_prior(metadata: PriorMetadata) -> TrainablePrior:
    """Build an untrained prior."""
    return get_prior_class(metadata)(metadata)


def save_prior(prior: TrainablePrior, path: Path) -> None:
    """Write the weights and the metadata to `path`, atomically."""
    weights = {name: tensor.cpu().contiguous() for name, tensor in prior.state_dict().items()}
    # One key, because safetensors writes several in a random order, and equal priors should be equal files.
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(weights, {f"{_METADATA_KEY_PREFIX}{FORMAT_VERSION}": prior.metadata.to_json()}))


def find_prior(path: Path) -> Path:
    """Return `path` if it is a file, else the prior in that results directory of nnUNetTrainerMLM."""
    for candidate in (
        path,
        path / PRIOR_FILE_NAME,
        path / "fold_all" / PRIOR_FILE_NAME,
        *sorted(path.glob(f"*/{PRIOR_FILE_NAME}")),
    ):
        if candidate.is_file():
            return candidate
    raise InputError(f"There is no prior at {path}. Make one with `nnunet-mlm train-prior`.")


def read_metadata(path: Path) -> PriorMetadata:
    """Read, migrate and validate a prior's metadata. Raise `InputError` if it is invalid or of a newer format."""
    message = f"{path} is not a prior, or is damaged. Copy it again, or make one with `nnunet-mlm train-prior`."
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
    except SafetensorError:
        raise InputError(message) from None
    try:
        ((key, text),) = (entry for entry in header.items() if entry[0].startswith(_METADATA_KEY_PREFIX))
        version = int(key.removeprefix(_METADATA_KEY_PREFIX))
        if version > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer nnunet-mlm. Upgrade nnunet-mlm to use it.")
        content = parse_json(text)
        metadata = PriorMetadata.model_validate(migrate_prior_metadata(content, version))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InputError(
            f"{message} Metadata {'.'.join(map(str, first_error['loc']))}: {first_error['msg']}."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise InputError(message) from None
    if not _is_field_valid(metadata.field):
        low, high = _FIELD_RANGE_MM
        raise InputError(
            f"{message} Metadata field: expected three lengths from {low} to {high:,} mm, "
            f"with an aspect ratio of at most {_MAX_FIELD_ASPECT_RATIO:,}."
        )
    return metadata


def _is_field_valid(field: list[float]) -> bool:
    """Check the bounds of `field`, which determines the size of the network's input."""
    low, high = _FIELD_RANGE_MM
    return len(field) == 3 and all(low <= length <= min(high, _MAX_FIELD_ASPECT_RATIO * min(field)) for length in field)


def load_prior(path: Path) -> TrainablePrior:
    """Load a prior on the CPU, frozen and in evaluation mode."""
    metadata, weights = read_metadata(path), load_file(path)
    mismatch_error = InputError(f"{path} holds weights that do not fit its settings. Copy it again.")
    # Before allocating, so that the metadata cannot request a network that is far larger than the file.
    if get_prior_class(metadata).count_min_parameters(metadata) > sum(tensor.numel() for tensor in weights.values()):
        raise mismatch_error
    prior = build_prior(metadata)
    try:
        prior.load_state_dict(weights)
    except RuntimeError:
        raise mismatch_error from None
    return prior.eval().requires_grad_(False)
