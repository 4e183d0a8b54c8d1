"""Parsing `dataset.json`, and how its labels reach the prior and adaptation."""

import json
import shutil

import numpy as np
import pytest

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.io.files import write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.prior.metadata import PriorMetadata
from nnunet_mlm.prior.serialization import build_prior, read_metadata
from tests.helpers import adapt, copy_first_scan, read_mask, read_voxels, save_voxels


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "labels",
    [
        {"Milz": 2, "background": 0, "lébér": 1},
        {"lébér": "1", "Milz": 2.0},
        {"0": "background", "1": "lébér", "2": "Milz"},
        {"Background": 0, "lébér": [1], "Milz": 2, "ignore": 3},
    ],
)
def test_each_dataset_json_form_and_encoding_is_parsed(tmp_path, labels, encoding):
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}, ensure_ascii=False), encoding)
    assert list(LabelSet.read(tmp_path / "dataset.json").organs.items()) == [("lébér", 1), ("Milz", 2)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"labels": {"a": 1,}}', "not valid JSON"),
        ('{"labels": ["liver"]}', 'has no "labels"'),
        ('{"labels": {"a": 1, "b": 1}}', "one name or one number"),
        ('{"labels": {"left kidney": 1, "kidney_left": 2}}', "one name or one number"),
        ('{"labels": {"a": [1, 2], "b": 2}}', "regions_class_order"),
    ],
)
def test_an_ambiguous_dataset_json_is_refused(tmp_path, text, cause):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        LabelSet.read(tmp_path / "dataset.json")


def test_a_label_may_have_two_components_and_shapeless_labels_are_not_matched(phantom_assets, tmp_path):
    for case, path in enumerate(sorted((phantom_assets.ct / "labelsTr").iterdir())):
        labels = np.array([0, 0, 0, 2, 2], np.uint8)[read_voxels(path)]
        labels[20:23, 10:13, 10:13], labels[20 : 21 + 2 * case, 2 : 3 + 2 * case, 30 : 31 + 2 * case] = 5, 7
        save_voxels(labels, tmp_path / "masks" / "labelsTr" / path.name)
    write_json(
        tmp_path / "masks" / "dataset.json", {"labels": {"0": "none", "2": "kidney", "5": "Tumor", "7": "irregular"}}
    )
    prior = nnunet_mlm.train_prior(tmp_path / "masks", tmp_path / "prior", recipe=phantom_assets.recipe, steps=2)
    metadata = read_metadata(prior)
    assert (metadata.organs[0].component_count, metadata.match_labels(metadata.labels.organs)) == (2, {0: 2})

    assert nnunet_mlm.refine(tmp_path / "masks" / "labelsTr", prior=prior, out=tmp_path / "refined") == []


def test_an_organ_truncated_by_the_field_of_view_still_has_a_shape(phantom_assets, tmp_path):
    labels = (read_voxels(phantom_assets.ct / "labelsTr" / "ct_00.nii.gz") == 1).astype(np.uint8)
    first_slice = np.nonzero(labels)[0].min()
    for stop in (first_slice + 1, first_slice + 3, None):
        save_voxels(labels[:stop], tmp_path / "labelsTr" / f"{stop}.nii.gz")
    write_json(tmp_path / "dataset.json", {"labels": {"liver": 1}})
    (liver,) = PriorMetadata.from_dataset(tmp_path, load_recipe()).organs
    assert liver.log_volume.deviation > 1.2
    assert liver.has_shape


def test_an_ignore_label_is_unknown_to_the_prior_and_not_background(phantom_assets, tmp_path):
    masks = shutil.copytree(phantom_assets.ct, tmp_path / "masks")
    labels = {"background": 0, "liver": 1, "spleen": 2, "ignore": 3}
    write_json(masks / "dataset.json", {"labels": labels, "unnamed_labels": "skip"})
    mask = next(iter(MaskDataset.find(masks).read().values()))
    prior = build_prior(PriorMetadata.from_dataset(masks, load_recipe(phantom_assets.recipe)))
    ((_, field),) = prior.create_examples([mask])
    assert (mask.labels.data == -1).sum() == (read_voxels(masks / "labelsTr" / "ct_00.nii.gz") == 3).sum()

    def count_unknown_voxels(label_mask):
        return sum(
            (prior.create_training_pair(label_mask, field, np.random.default_rng(seed))[1] == prior.unknown_label).sum()
            for seed in range(3)
        )

    assert count_unknown_voxels(mask) > count_unknown_voxels(
        read_mask(masks / "labelsTr" / "ct_00.nii.gz", prior.metadata.labels)
    )


def test_adaptation_matches_aliases_and_keeps_an_organ_that_the_prior_lacks(phantom_assets, tmp_path):
    source = shutil.copytree(phantom_assets.source, tmp_path / "source")
    labels = {"background": 0, "Leber": 1, "tumour": 2, "Kidney Right": 3, "kidney_left": 4}
    write_json(source / "dataset.json", {"labels": labels, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"})
    options = {"source": source, "source_orientation": "LPS", "organ_map": {"Leber": "liver"}}
    output_directory = adapt(
        phantom_assets, tmp_path / "out", images=copy_first_scan(phantom_assets.ct, tmp_path / "scan"), **options
    )
    scored_organs = [line.split(",")[1] for line in (output_directory / "scores.csv").read_text().splitlines()[1:]]
    assert scored_organs == ["Leber", "Kidney Right", "kidney_left"]
    assert (read_voxels(output_directory / "predictions" / "ct_00.nii.gz") == 2).any()
