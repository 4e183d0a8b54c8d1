"""The copy of its prior that an adapted model carries in its checkpoint, and so also in an exported zip."""

from pathlib import Path

import torch

from nnunet_mlm.io.conversion import convert_once
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.nnunet.plans import AdaptationRun, read_run
from nnunet_mlm.nnunet.source_model import PRIOR_KEY, SourceModel
from nnunet_mlm.prior.serialization import PRIOR_FILE_NAME, read_metadata


def create_prior_entry(path: Path) -> dict[str, torch.Tensor]:
    """Return the checkpoint entry with the bytes of the prior file `path`."""
    return {PRIOR_KEY: torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)}


def find_stored_prior(source: SourceModel) -> tuple[Path, LabelMapping] | None:
    """Return a temporary file with the prior that `source` was adapted with, and the mapping to its labels."""
    content, run = source.prior_bytes, read_run(source.plans)
    if content is None or not isinstance(run, AdaptationRun):
        return None
    path = convert_once(
        source.checkpoint / PRIOR_FILE_NAME, [source.checkpoint], lambda copy: copy.write_bytes(content.numpy().data)
    )
    return path, read_metadata(path).match_labels(source.organs, run.organ_map)
