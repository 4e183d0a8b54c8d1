import pytest

from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.prior.training import compute_reconstruction_dice
from tests.helpers import read_mask, save_reoriented


def test_reconstruction_is_independent_of_the_file_orientation(phantom_assets, tmp_path):
    original = phantom_assets.mr / "labelsTr" / "mr_00.nii.gz"
    save_reoriented(original, tmp_path / "reoriented.nrrd", "IRA")
    prior = load_prior(phantom_assets.paper_prior)
    first, second = (
        compute_reconstruction_dice(prior, read_mask(path, prior.metadata.labels))
        for path in (original, tmp_path / "reoriented.nrrd")
    )
    assert min(first.values()) > 0.7
    assert second == pytest.approx(first, abs=0.01)
