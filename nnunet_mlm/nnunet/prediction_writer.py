"""Writes a directory of predictions, with the files that nnU-Net's tools expect beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from nnunet_mlm.geometry.orientation import get_array_axes
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.inference.model import SegmentationModel
from nnunet_mlm.io.files import write_json
from nnunet_mlm.io.volumes import write_nifti_geometry
from nnunet_mlm.nnunet.export import predict_case, write_labels, write_probabilities
from nnunet_mlm.nnunet.postprocessing import Postprocessing, apply_postprocessing
from nnunet_mlm.nnunet.preprocessed_dataset import CaseDataset
from nnunet_mlm.nnunet.reorientation import READER
from nnunet_mlm.nnunet.validation_labels import LabelTranslation
from nnunet_mlm.runtime import distributed

Outputs = Mapping[Path, LabelTranslation]
"""The directories to write, each with its label values. Probabilities go to the first."""


@dataclass(frozen=True)
class PredictionWriter:
    """Predicts cases of `dataset` with `model`. `plans` and `dataset_json` are the exported model's."""

    model: SegmentationModel
    dataset: CaseDataset
    plans: dict[str, Any]
    dataset_json: dict[str, Any]
    extensions: Mapping[str, str]
    geometries: Mapping[str, dict[str, Any]]
    """By case, the result of `VolumeReader.read_nifti_geometry`."""
    stock_reader: str
    """The reader of the stock models that the saved probabilities can be ensembled with."""

    def write_cases(self, names: Sequence[str], outputs: Outputs, **options: Any) -> None:
        """Call `write_case` for each of `names`, split across ranks."""
        distributed.run_on_rank_zero(lambda: self.write_descriptions(outputs))
        for name in distributed.iterate_shard(names, "Predicting"):
            self.write_case(name, outputs, **options)
        distributed.gather_objects(None)  # A barrier: every rank's files exist on return.

    def write_case(
        self,
        name: str,
        outputs: Outputs,
        *,
        save_probabilities: bool = False,
        postprocessing: Postprocessing | None = None,
    ) -> Volume:
        """Predict and write the case `name`. Return its label map, at the file's resolution and with model labels."""
        labels, probabilities = predict_case(
            self.model, self.dataset, name, self.plans, self.dataset_json, with_probabilities=save_probabilities
        )
        labels = apply_postprocessing(labels, postprocessing or [])
        axes = get_array_axes(self.dataset.read_orientation(name))
        for index, (directory, translation) in enumerate(outputs.items()):
            mask_path = directory / (name + self.extensions[name])
            write_labels(translation.translate_labels(labels), self.dataset, name, mask_path)
            write_nifti_geometry(mask_path, self.geometries.get(name, {}))
            if index == 0 and probabilities is not None:
                write_probabilities(
                    translation.translate_probabilities(probabilities), axes, mask_path, self._reader_name
                )
        return Volume(torch.from_numpy(labels)[None], self.dataset.get_file_grid(name, axes))

    @property
    def _reader_name(self) -> str:
        # nibabel's readers lay arrays out as SimpleITK's do, but open only NIfTI files.
        return READER if self.stock_reader.endswith("WithReorient") else "SimpleITKIO"

    def write_descriptions(self, outputs: Outputs) -> None:
        """Write `dataset.json` and `plans.json` to each directory."""
        shared = {key: value for key, value in self.dataset_json.items() if key != "regions_class_order"}
        for directory, translation in outputs.items():
            write_json(directory / "dataset.json", shared | translation.describe_labels())
            write_json(directory / "plans.json", self.plans | {"image_reader_writer": self._reader_name})
