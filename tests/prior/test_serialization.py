import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.prior.serialization import load_prior, read_metadata, save_prior


def test_save_and_load_preserve_the_metadata_and_the_bytes(phantom_assets, tmp_path):
    prior = load_prior(phantom_assets.paper_prior)
    assert prior.metadata.names == ["liver", "spleen", "right_kidney", "left_kidney"]
    assert (prior.metadata.config.steps, prior.metadata.orientation) == (60, "LPS")
    save_prior(prior, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == phantom_assets.paper_prior.read_bytes()


def test_newer_and_corrupt_priors_are_rejected(phantom_assets, tmp_path):
    save_file(load_file(phantom_assets.paper_prior), tmp_path / "newer", {"nnunet-mlm-prior/4": "{}"})
    with pytest.raises(InputError, match="newer nnunet-mlm"):
        load_prior(tmp_path / "newer")
    (tmp_path / "truncated").write_bytes(phantom_assets.paper_prior.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        load_prior(tmp_path / "truncated")


@pytest.mark.parametrize(
    ("prior_name", "overrides", "config_overrides", "expected_message"),
    [
        ("prior", {}, {"width": 100_000}, "settings.repairer.width.* 256"),
        ("prior", {}, {"width": 256}, "do not fit"),
        ("prior", {"field": [1e5, 0.1, 1e5]}, {}, "aspect ratio"),
        ("prior", {"field": [300, 0, 300]}, {}, "three lengths"),
        ("prior", {"field": []}, {}, "three lengths"),
        ("paper_prior", {}, {"size": "paper"}, "do not fit"),
    ],
)
def test_metadata_that_declares_a_huge_network_is_rejected_before_allocation(
    phantom_assets, tmp_path, monkeypatch, prior_name, overrides, config_overrides, expected_message
):
    original = getattr(phantom_assets, prior_name)
    metadata = read_metadata(original).model_dump(mode="json") | overrides
    metadata["settings"] |= config_overrides
    save_file(load_file(original), tmp_path / "huge", {"nnunet-mlm-prior/3": json.dumps(metadata)})
    monkeypatch.setattr(
        "nnunet_mlm.prior.serialization.build_prior", lambda metadata: pytest.fail("allocated the network")
    )
    with pytest.raises(InputError, match=f"huge.*{expected_message}"):
        load_prior(tmp_path / "huge")


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("metadata", ["[" * 10**6, "[]", '{"organs": [1]}'], ids=["nested", "list", "wrong type"])
def test_malformed_metadata_is_rejected(tmp_path, version, metadata):
    save_file({}, tmp_path / "prior", {f"nnunet-mlm-prior/{version}": metadata})
    with pytest.raises(InputError, match="is not a prior"):
        load_prior(tmp_path / "prior")


def test_train_prior_keeps_an_existing_file_and_leaves_only_its_own(phantom_assets, tmp_path):
    out = shutil.copy(phantom_assets.paper_prior, tmp_path / "prior")
    with pytest.raises(InputError, match="--overwrite"):
        nnunet_mlm.train_prior(phantom_assets.ct, out, steps=2)
    nnunet_mlm.train_prior(phantom_assets.ct, out, recipe="paper", steps=2, seed=7, overwrite=True)
    assert read_metadata(out).seed == 7
    assert list(tmp_path.iterdir()) == [out]
