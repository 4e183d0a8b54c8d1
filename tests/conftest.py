import os

os.environ["nnUNet_def_n_proc"] = "1"  # noqa: SIM112
os.environ["OMP_NUM_THREADS"] = "1"  # Two processes with a thread each are much faster than one with two.

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import settings

import nnunet_mlm
from nnunet_mlm.data.phantoms import write_phantoms
from nnunet_mlm.nnunet.baseline import preprocess_small_configuration, train_small_model
from nnunet_mlm.nnunet.paths import PREPROCESSED, RAW, RESULTS, use_workspace
from nnunet_mlm.runtime.console import configure_console_logging
from tests.helpers import adapt

SHORT_RECIPE = """
extends: default
prior: {side: 24, steps: 400}
adaptation: {rounds: 2, later_views: []}
"""

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_nnunet_variables(monkeypatch):
    for variable in (RAW, PREPROCESSED, RESULTS):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(autouse=True, scope="session")
def console_logging():
    """Configure logging as the commands do, so that tests can read the log from standard output."""
    configure_console_logging()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def phantom_assets(tmp_path_factory):
    """Phantoms in two contrasts, with a stock model and two priors trained on the first. Tests must not change it.

    Training takes minutes. Set NNUNET_MLM_TEST_ASSETS to a directory to keep the result between test runs.
    """
    directory = Path(os.environ.get("NNUNET_MLM_TEST_ASSETS") or tmp_path_factory.mktemp("phantom_assets"))
    assets = SimpleNamespace(
        directory=directory,
        ct=directory / RAW / "Dataset901_PhantomCT",
        mr=directory / RAW / "Dataset902_PhantomMR",
        source=directory / RESULTS / "Dataset901_PhantomCT" / "nnUNetTrainerNoMirroring__nnUNetPlans__3d_small",
        paper_prior=directory / "paper.safetensors",
        prior=directory / "default.safetensors",
        recipe=directory / "quick.yaml",
    )
    with FileLock(f"{directory}.lock"):
        if not assets.prior.exists():
            with use_workspace(directory):
                write_phantoms(assets.ct, "CT", 6, seed=1)
                write_phantoms(assets.mr, "MR", 5, seed=2)
                preprocess_small_configuration(901)
                train_small_model(901, epochs=2)
            nnunet_mlm.train_prior(assets.ct, assets.paper_prior, recipe="paper", steps=60, overwrite=True)
            assets.recipe.write_text(SHORT_RECIPE)
            nnunet_mlm.train_prior(assets.ct, assets.prior, recipe=assets.recipe)
    return assets


@pytest.fixture(scope="session")
def adapted(phantom_assets, tmp_path_factory):
    """The output of `adapt` on the MR phantoms, with no source scans."""
    return adapt(phantom_assets, tmp_path_factory.mktemp("adapted"), steps=150)


@pytest.fixture
def workspace(phantom_assets, tmp_path, monkeypatch):
    """A private copy of the phantom datasets, with nnU-Net's variables set."""
    for variable in (RAW, PREPROCESSED):
        shutil.copytree(phantom_assets.directory / variable, tmp_path / variable)
    for variable in (RAW, PREPROCESSED, RESULTS):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return SimpleNamespace(
        ct=tmp_path / RAW / phantom_assets.ct.name,
        mr=tmp_path / RAW / phantom_assets.mr.name,
        preprocessed=tmp_path / PREPROCESSED,
        results=tmp_path / RESULTS,
    )
