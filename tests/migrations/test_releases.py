"""Files written by earlier releases still load. Each zip has two tiny priors; 0.1.0 and 0.3.1 also have runs."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nnunet_mlm
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.io.files import read_json
from nnunet_mlm.migrations.recipes import EARLIER_DEFAULT_RECIPE, get_canonical_adaptation
from nnunet_mlm.nnunet.paths import use_workspace
from nnunet_mlm.prior.serialization import load_prior
from tests.helpers import are_weights_equal, hash_files, read_voxels, read_weights, train


@pytest.fixture
def stored_files(tmp_path, release):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / f"{release}.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.1"])
@pytest.mark.parametrize("kind", ["repairer", "inpainter"])
def test_stored_priors_load_and_score_as_in_release_031(phantom_assets, stored_files, release, kind):
    path = stored_files / f"{kind}.safetensors"
    prior = load_prior(path)
    assert prior.metadata.labels.organs == {"liver": 1, "spleen": 2, "right_kidney": 3, "left_kidney": 4}
    assert all(torch.equal(weight, prior.state_dict()[name]) for name, weight in load_file(path).items())
    # These priors are almost untrained, so no absolute threshold is meaningful. The file has release 0.3.1's scores.
    expected = read_json(Path(__file__).with_name("scores_0.3.1.json"))[release][kind]
    scores = [row.score for row in nnunet_mlm.score(phantom_assets.mr / "labelsTr", prior=path)]
    assert scores == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("release", ["0.1.0"])
def test_plans_and_a_checkpoint_of_format_1_resume(stored_files, capsys):
    with use_workspace(stored_files):
        fold = train(continue_training=True)
    assert "resumed at step 10" in capsys.readouterr().out
    assert read_weights(fold)
    assert (fold / "report.html").is_file()


@pytest.mark.parametrize("release", ["0.3.1"])
class TestRelease031:
    def run_adaptation(self, stored_files, out, **options):
        images, prior = (
            stored_files / "nnUNet_raw/Dataset902_PhantomMR/imagesTr",
            stored_files / "repairer.safetensors",
        )
        inputs = {
            "source": stored_files / "source",
            "source_orientation": "LPS",
            "recipe": stored_files / "custom.yaml",
        }
        return nnunet_mlm.adapt(images=images, prior=prior, out=stored_files / out, steps=24, **inputs, **options)

    def test_recipes_keep_their_values(self, stored_files):
        for name, expected in read_json(stored_files / "recipes.json").items():
            recipe = load_recipe(stored_files / name, default=EARLIER_DEFAULT_RECIPE).model_dump(mode="json")
            assert recipe | {"adaptation": get_canonical_adaptation(recipe["adaptation"])} == expected, name

    @pytest.mark.parametrize("plans", ["nnUNetMLMPlans", "nnUNetMLMPaper"])
    def test_interrupted_training_resumes(self, stored_files, plans, capsys):
        with use_workspace(stored_files):
            fold = train(plans=plans, continue_training=True)
        output = capsys.readouterr().out
        assert "resumed at step 10" in output
        assert "step 24/24" in output
        assert (fold / "validation/mr_00.nii.gz").is_file()

    def test_a_finished_run_validates_to_the_same_masks(self, stored_files):
        (fold,) = stored_files.glob("nnUNet_results/*/*nnUNetMLMFinished*/fold_all")
        expected, checkpoint = read_voxels(fold / "validation/mr_00.nii.gz"), read_weights(fold)
        with use_workspace(stored_files):
            train(plans="nnUNetMLMFinished", continue_training=True)
        assert (read_voxels(fold / "validation/mr_00.nii.gz") == expected).mean() > 0.99
        assert are_weights_equal(read_weights(fold), checkpoint)

    def test_interrupted_commands_resume(self, stored_files, capsys):
        out = self.run_adaptation(stored_files, "interrupted")
        dataset = stored_files / "nnUNet_raw/Dataset901_PhantomCT"
        nnunet_mlm.train_prior(dataset, stored_files / "interrupted.safetensors", recipe=stored_files / "custom.yaml")
        assert capsys.readouterr().out.count("resumed at step 10") == 2
        assert (out / "model/fold_all/checkpoint_final.pth").is_file()
        assert not (out / "work").exists()

    def test_a_finished_output_is_recognized_and_overwritten_on_request(self, stored_files):
        (stored_files / "finished/predictions/mine.nii.gz").write_text("mine")
        before = hash_files(stored_files / "finished")
        assert hash_files(self.run_adaptation(stored_files, "finished")) == before
        out = self.run_adaptation(stored_files, "finished", seed=5, overwrite=True)
        assert read_json(out / "model/plans.json")["mlm"]["recipe"]["seed"] == 5
        assert (out / "predictions/mine.nii.gz").read_text() == "mine"
