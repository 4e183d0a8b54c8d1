"""The default recipe from end to end, on phantoms."""

import shutil

import numpy as np
import pytest
import torch

from nnunet_mlm.data.masks import remap_labels
from nnunet_mlm.io.files import write_json
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.labeled_dataset import LabeledDataset
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.source_model import SourceModel
from tests.helpers import (
    adapt,
    are_weights_equal,
    compute_mean_dice,
    copy_first_scan,
    read_voxels,
    read_weights,
    write_student_recipe,
)


@pytest.fixture
def mirroring_source(phantom_assets, tmp_path):
    source = shutil.copytree(phantom_assets.source, tmp_path / "source")
    path = source / "fold_all" / "checkpoint_final.pth"
    torch.save(read_checkpoint(path) | {"inference_allowed_mirroring_axes": (0,)}, path)
    return source


def load_source_weights(phantom_assets):
    """Return the source's weights as `adapt` exports them."""
    source = SourceModel.load(phantom_assets.source)
    return Reorientation.from_orientation(source, "LPS").convert(source.load_network()).state_dict()


def test_adaptation_recovers_from_a_contrast_shift_with_and_without_source_data(phantom_assets, adapted, tmp_path):
    predict_stock(phantom_assets.source, phantom_assets.mr / "imagesTr", tmp_path / "stock")
    min_dice = max(0.7, compute_mean_dice(tmp_path / "stock", phantom_assets.mr) + 0.2)
    for out in (adapted, adapt(phantom_assets, tmp_path / "out", steps=150, source_data=phantom_assets.ct)):
        assert compute_mean_dice(out / "predictions", phantom_assets.mr) > min_dice
        assert "Kept the last weights" in (out / "report.html").read_text()


def test_with_no_shift_the_source_is_kept(phantom_assets, tmp_path, capsys):
    images = phantom_assets.ct / "imagesTr"
    adapted = adapt(phantom_assets, tmp_path / "out", images=images, steps=10)
    assert "Kept the source model" in capsys.readouterr().out
    assert "no clear difference" in (adapted / "report.html").read_text()
    assert are_weights_equal(read_weights(adapted / "model/fold_all"), load_source_weights(phantom_assets))


def test_collapsed_weights_are_not_the_result(phantom_assets, tmp_path, capsys):
    recipe = tmp_path / "diverging.yaml"
    recipe.write_text(f"extends: {phantom_assets.recipe}\nadaptation: {{learning_rate: 5}}")
    images = copy_first_scan(phantom_assets.mr, tmp_path / "scans")
    out = adapt(phantom_assets, tmp_path / "out", images=images, steps=20, recipe=recipe)
    # Model selection keeps the source's weights, under either normalization.
    assert "Kept the source" in capsys.readouterr().out
    assert are_weights_equal(read_weights(out / "model/fold_all"), load_source_weights(phantom_assets))


@pytest.mark.parametrize(("steps", "mirror_axes"), [(0, (0,)), (4, None)])
def test_the_exported_model_mirrors_only_if_it_is_the_source(
    phantom_assets, mirroring_source, tmp_path, steps, mirror_axes
):
    images = copy_first_scan(phantom_assets.mr, tmp_path / "scans")
    recipe = write_student_recipe(phantom_assets, tmp_path) if steps else phantom_assets.recipe
    options = {"source": mirroring_source, "source_data": phantom_assets.ct, "images": images, "recipe": recipe}
    out = adapt(phantom_assets, tmp_path / "out", steps=steps, **options)
    checkpoint = read_checkpoint(out / "model/fold_all/checkpoint_final.pth")
    assert checkpoint["inference_allowed_mirroring_axes"] == mirror_axes
    predict_stock(out / "model", images, out / "stock")
    plugin, stock = (read_voxels(out / name / "mr_00.nii.gz") for name in ("predictions", "stock"))
    assert (plugin == stock).mean() > 0.999


def test_source_labels_are_renumbered_by_name(phantom_assets, tmp_path):
    data = shutil.copytree(phantom_assets.ct, tmp_path / "data")
    labels = {"background": 0, "Kidney Left": 1, "Kidney Right": 2, "aorta": 3, "spleen": 4, "liver": 5, "ignore": 6}
    write_json(data / "dataset.json", {"labels": labels})
    value_mapping = LabeledDataset.inspect(data, SourceModel.load(phantom_assets.source)).value_mapping
    assert remap_labels(np.arange(7), value_mapping).tolist() == [0, 4, 3, 0, 2, 1, -1]
