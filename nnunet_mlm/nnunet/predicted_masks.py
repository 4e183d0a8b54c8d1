"""Makes a prior's training masks from the source's most consistent predictions, for a user who has none."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch

from nnunet_mlm.config.schema import View
from nnunet_mlm.data.cases import subsample_cases
from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.orientation import get_array_axes
from nnunet_mlm.geometry.volume import reorient
from nnunet_mlm.io.files import write_atomically, write_json
from nnunet_mlm.nnunet.model_loading import load_model
from nnunet_mlm.nnunet.preprocessing import select_normalization_schemes
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.scan_dataset import ScanDataset
from nnunet_mlm.nnunet.target_dataset import TargetDataset
from nnunet_mlm.quality.consensus import select_consensus_labels
from nnunet_mlm.transforms.views import apply_view

MAX_CASE_COUNT = 32
_KEPT_FRACTION, _MIN_KEPT_COUNT = 0.5, 3
_ITK_AXES = get_array_axes("LPS")


def write_predicted_masks(
    reorientation: Reorientation, target: TargetDataset, views: tuple[View, ...], directory: Path, device: torch.device
) -> None:
    """Write a dataset of model-labeled masks, from the scans on which the source's `views` agree most."""
    source, plans = reorientation.source, reorientation.create_plans()
    configuration = plans["configurations"][source.configuration_name]
    configuration["normalization_schemes"] = select_normalization_schemes(
        configuration["normalization_schemes"], target.is_ct
    )
    dataset, model = ScanDataset(target.files, plans), load_model(reorientation, device)
    network, candidates = model.load_source(), []
    for name in dataset.iterate_names(subsample_cases(dataset.names, MAX_CASE_COUNT), "Predicting masks"):
        image = dataset.load_case(name).load_image(model.axes).to(device)
        predictions = [model.predict_labels(network, image)]
        predictions += [
            model.predict_labels(network, apply_view(each, image, model.intensity_ranges)) for each in views
        ]
        labels, consistency = select_consensus_labels([prediction.data[0].numpy() for prediction in predictions])
        if labels.any():
            voxels = reorient(torch.from_numpy(labels), model.axes, _ITK_AXES).numpy()
            candidates.append((consistency, voxels, image.grid.reorient(model.axes, _ITK_AXES).spacing))
    if not candidates:
        raise InputError(f"{source.directory} finds no organ in any scan. Give --masks or --prior.")
    candidates.sort(key=lambda candidate: -candidate[0])
    with write_atomically(directory) as staging:
        (staging / "labelsTr").mkdir(parents=True)
        write_json(staging / "dataset.json", {"labels": {"background": 0} | source.organs})
        kept_count = max(_MIN_KEPT_COUNT, round(_KEPT_FRACTION * len(candidates)))
        for index, (_, voxels, spacing) in enumerate(candidates[:kept_count]):
            mask = sitk.GetImageFromArray(np.ascontiguousarray(voxels))
            mask.SetSpacing(spacing[::-1].tolist())
            sitk.WriteImage(mask, staging / "labelsTr" / f"predicted_{index:02}.nii.gz")
