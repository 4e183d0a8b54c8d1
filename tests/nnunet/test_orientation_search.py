"""The search for a source's orientation where nothing records it. The phantoms' source was trained in LPS."""

import shutil

import pytest

from nnunet_mlm import InputError
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.nnunet import orientation_search
from nnunet_mlm.nnunet.orientation_search import select_orientation
from tests.helpers import ORIENTATIONS, adapt, compute_mean_dice, copy_first_scan


@pytest.fixture
def source_without_dataset(phantom_assets, tmp_path):
    source = shutil.copytree(phantom_assets.source, tmp_path / "downloaded")
    write_json(source / "plans.json", read_json(source / "plans.json") | {"dataset_name": "Dataset777_Elsewhere"})
    return source


def test_all_48_orientations_are_candidates():
    assert sorted(orientation_search._ORIENTATIONS) == sorted(ORIENTATIONS)


def test_the_best_orientation_must_lead_by_the_margin():
    assert select_orientation({"LPS": 0.67, "RPS": 0.6}) is None
    assert select_orientation({"LPS": 0.69, "RPS": 0.6}) == "LPS"


def test_the_search_finds_the_training_orientation(phantom_assets, source_without_dataset, tmp_path, monkeypatch):
    # Of all 48, LPI and LSP score best after LPS and the ambiguous LAS. Two candidates reach the second case.
    monkeypatch.setattr(orientation_search, "_ORIENTATIONS", ["RAS", "RPS", "LPS", "LPI", "LSP"])
    monkeypatch.setattr(orientation_search, "_CANDIDATE_COUNTS", (5, 2))
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    shutil.copy(phantom_assets.ct / "imagesTr/ct_01_0000.nii.gz", images)
    out = adapt(phantom_assets, tmp_path / "out", source=source_without_dataset, images=images, steps=0)
    assert read_json(out / "model" / "plans.json")["mlm"]["source_orientation"] == "LPS"
    assert compute_mean_dice(out / "predictions", phantom_assets.ct) > 0.8


def test_an_ambiguous_orientation_is_refused(phantom_assets, source_without_dataset, tmp_path, monkeypatch):
    # The phantoms' network is almost invariant to an anterior-posterior flip: LPS scores 0.90, and LAS 0.87.
    monkeypatch.setattr(orientation_search, "_ORIENTATIONS", ["RPS", "LAS", "LPS"])
    images = copy_first_scan(phantom_assets.ct, tmp_path / "scans")
    with pytest.raises(InputError, match=r"L[AP]S 0\.\d+, L[AP]S 0\.\d+, RPS .*--source-orientation"):
        adapt(phantom_assets, tmp_path / "out", source=source_without_dataset, images=images, steps=0)
