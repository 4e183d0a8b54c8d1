"""An organ that neither the source nor the prior has seen: the phantoms' left kidney."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import nnunet_mlm
from benchmarks.partial_sources import copy_with_organs
from nnunet_mlm import InputError
from nnunet_mlm.adaptation.model_selection import ModelSelector
from nnunet_mlm.io.files import write_json
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.metrics.segmentation import compute_organ_means, score_directory
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.prior.serialization import load_prior, read_metadata
from nnunet_mlm.prior.training import compute_reconstruction_dice
from nnunet_mlm.training.losses import compute_dice_ce_loss, merge_into_background
from tests.helpers import adapt, copy_first_scan, read_mask, read_voxels, run_command
from tests.nnunet.test_source_model import REGIONS, create_source_variant

SOURCE_ORGANS = ["liver", "spleen", "right_kidney"]


@pytest.fixture(scope="module")
def partial(phantom_assets, tmp_path_factory):
    directory = tmp_path_factory.mktemp("partial")
    old = copy_with_organs(phantom_assets.ct, [f"ct_0{case}" for case in range(1, 6)], SOURCE_ORGANS, directory / "old")
    one = copy_with_organs(phantom_assets.ct, ["ct_00"], ["left_kidney"], directory / "one")
    source = SourceModel.load(phantom_assets.source)
    weights = {key: weight[:4] if "seg_layers" in key else weight for key, weight in source.weights.items()}
    labels = {"labels": {name: value for value, name in enumerate(["background", *SOURCE_ORGANS])}}
    replace(source, weights=weights, dataset_json=source.dataset_json | labels).copy_to(directory / "source")
    start = nnunet_mlm.train_prior(old, directory / "start", recipe=phantom_assets.recipe, steps=60)
    prior = nnunet_mlm.train_prior(one, directory / "prior", start_from=start)
    return SimpleNamespace(old=old, one=one, source=directory / "source", start=start, prior=prior)


def score_reconstruction(path, phantom_assets):
    prior = load_prior(path)
    return compute_reconstruction_dice(
        prior, read_mask(phantom_assets.mr / "labelsTr" / "mr_00.nii.gz", prior.metadata.labels)
    )


def test_one_mask_gives_a_denoising_prior_the_organs_volume_and_position(phantom_assets, partial):
    before, after, complete = map(read_metadata, (partial.start, partial.prior, phantom_assets.prior))
    assert after.organs[:3] == before.organs
    assert after.labels.organs == complete.labels.organs
    assert after.organs[3].volume == pytest.approx(complete.organs[3].volume, rel=0.3)
    assert after.organs[3].relative_position == pytest.approx(complete.organs[3].relative_position, abs=20)
    assert min(score_reconstruction(partial.prior, phantom_assets).values()) > 0.9


def test_a_denoising_priors_field_of_view_grows_to_contain_a_distant_organ(phantom_assets, tmp_path):
    old, one = (
        copy_with_organs(phantom_assets.ct, ["ct_00"], [name], tmp_path / name) for name in ("left_kidney", "liver")
    )
    start = nnunet_mlm.train_prior(old, tmp_path / "start", recipe=phantom_assets.recipe, steps=20)
    wider = nnunet_mlm.train_prior(one, tmp_path / "wider", start_from=start)
    before, after = (load_prior(path) for path in (start, wider))
    assert after.field.extent.prod() > 3 * before.field.extent.prod()
    assert after.field.spacing == pytest.approx(before.field.spacing, rel=0.3)
    assert after.metadata.labels.organs == {"left_kidney": 1, "liver": 2}
    mask = read_mask(
        phantom_assets.mr / "labelsTr" / "mr_00.nii.gz", LabelSet.from_values({"left_kidney": 4, "liver": 1})
    )
    assert min(compute_reconstruction_dice(after, mask).values()) > 0.9


def test_masks_of_all_organs_train_the_shared_weights_too(phantom_assets, partial, tmp_path):
    tuned = nnunet_mlm.train_prior(phantom_assets.ct, tmp_path / "prior", start_from=partial.start, steps=10)
    before, alone, together = (load_prior(path).network.positions for path in (partial.start, partial.prior, tuned))
    assert (alone - before).abs().max() < 1e-4 < (together - before).abs().max()
    assert min(score_reconstruction(tuned, phantom_assets).values()) > 0.9


@pytest.mark.slow
def test_an_mlm_prior_learns_an_organ_without_forgetting(phantom_assets, partial, tmp_path):
    start = nnunet_mlm.train_prior(partial.old, tmp_path / "start", recipe="paper", steps=30)
    after_one_step = nnunet_mlm.train_prior(partial.one, tmp_path / "barely", start_from=start, steps=1)
    run_command(["nnunet-mlm", "train-prior", partial.one, "--from", start, "--out", tmp_path / "tuned"])
    before, after = (score_reconstruction(path, phantom_assets) for path in (after_one_step, tmp_path / "tuned"))
    assert after.pop("left_kidney") > before["left_kidney"] + 0.005
    assert after == pytest.approx(score_reconstruction(start, phantom_assets), abs=0.01)
    old, new = (load_prior(path).state_dict() for path in (start, tmp_path / "tuned"))
    assert all(torch.equal(weight, new[name][: len(weight)]) for name, weight in old.items())


def test_adaptation_learns_the_organ_from_one_scan_and_stock_nnunet_predicts_it(phantom_assets, partial, tmp_path):
    options = {"source": partial.source, "prior": partial.prior, "source_data": partial.old, "steps": 200}
    out = adapt(phantom_assets, tmp_path / "out", new_organs=partial.one, **options)
    labels = LabelSet.read(out / "model" / "dataset.json")
    means = compute_organ_means(score_directory(out / "predictions", labels, phantom_assets.mr / "labelsTr", labels))
    assert list(means) == [*SOURCE_ORGANS, "left_kidney"]
    assert min(means.values()) > 0.6
    predict_stock(out / "model", copy_first_scan(phantom_assets.mr, tmp_path / "scans"), out / "stock")
    plugin, stock = (read_voxels(out / name / "mr_00.nii.gz") for name in ("predictions", "stock"))
    assert (plugin == stock).mean() > 0.999


@torch.no_grad()
def test_a_source_with_an_added_output_predicts_as_before(phantom_assets):
    source = create_source_variant(phantom_assets, dataset_json={"labels": {"background": 0, "liver": 1, "ignore": 2}})
    extended = source.add_organs(["aorta"])
    image = torch.randn(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    assert (extended.organs, extended.labels.ignore) == ({"liver": 1, "aorta": 2}, 3)
    assert torch.equal(extended.load_network()(image).argmax(1), source.load_network()(image).argmax(1))


def test_an_unlabeled_organ_may_lie_in_the_background_and_nowhere_else():
    def compute_loss(label):
        logits = torch.tensor([0.0, 0, 9]).view(1, 3, 1, 1, 1)
        labels = torch.full((1, 1, 1, 1), label)
        return compute_dice_ce_loss(
            logits, labels, labels >= 0, lambda _, case_logits: merge_into_background(case_logits, [2])
        )

    assert compute_loss(0) < 0.01 < 8 < compute_loss(1)


def test_a_source_that_lacks_an_organ_is_never_the_result():
    selector = ModelSelector(0.01, can_keep_source=False)
    for step, score in enumerate((0.9, 0.89, 0.88)):
        selector.add_candidate(step, score, torch.nn.Linear(1, 1))
    assert selector.select_step(source_score=0.9)[0] == 2


def test_invalid_inputs_are_rejected_with_the_fix(phantom_assets, partial, tmp_path):
    create_source_variant(phantom_assets, dataset_json=REGIONS).copy_to(tmp_path / "regions")
    incomplete = shutil.copytree(partial.one, tmp_path / "lacking")
    write_json(incomplete / "dataset.json", {"labels": {"background": 0, "left_kidney": 1, "aorta": 2}})
    options = {"source": partial.source, "prior": partial.prior, "new_organs": partial.one}
    for changes, message in (
        ({"prior": partial.start}, "--from PRIOR"),
        ({"source": phantom_assets.source}, "already has every label"),
        ({"source": tmp_path / "regions"}, "predicts regions"),
        ({"recipe": "paper"}, "Leave out --new-organs"),
        ({"new_organs": incomplete}, "No mask .* holds aorta"),
    ):
        with pytest.raises(InputError, match=message):
            adapt(phantom_assets, tmp_path / "out", **options | changes)
    with pytest.raises(InputError, match="Leave out --recipe"):
        nnunet_mlm.train_prior(partial.one, tmp_path / "prior", start_from=partial.start, recipe="paper")
    with pytest.raises(InputError, match="already knows every organ"):
        nnunet_mlm.train_prior(partial.one, tmp_path / "prior", start_from=phantom_assets.prior)
    with pytest.raises(InputError, match="another --out"):
        nnunet_mlm.train_prior(partial.one, partial.start, start_from=partial.start, overwrite=True)
