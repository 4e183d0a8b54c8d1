"""SIGKILL, SIGINT, full disks and concurrent runs. NNUNET_MLM_KILLS sets the number of kills."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.io.files import lock_directory, remove_path
from tests.helpers import (
    adapt,
    are_weights_equal,
    copy_first_scan,
    hash_files,
    keep_first_cases,
    read_voxels,
    read_weights,
    run_command,
    train,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")
KILL_COUNT = int(os.environ.get("NNUNET_MLM_KILLS", 2))
# Prints a line after its imports, so that the kills interrupt the run itself.
COMMAND = """
import resource, signal
import nnunet_mlm.cli, nnunet_mlm.workflows.adaptation

# A shell starts background jobs with SIGINT ignored, and pytest's children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
{setup}
print(flush=True)
nnunet_mlm.cli.main()
"""


def build_command(phantom_assets, images, out, setup=""):
    options = {
        "source": phantom_assets.source,
        "images": images,
        "prior": phantom_assets.prior,
        "recipe": phantom_assets.recipe,
    }
    arguments = [f"--{name}={value}" for name, value in (options | {"out": out, "steps": 60}).items()]
    return [sys.executable, "-u", "-c", COMMAND.format(setup=setup), "adapt", "--overwrite", *arguments]


def start_process(arguments):
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    process.stdout.readline()
    return process


@pytest.fixture(scope="module")
def images(phantom_assets, tmp_path_factory):
    dataset = shutil.copytree(phantom_assets.mr, tmp_path_factory.mktemp("target") / "dataset")
    return keep_first_cases(dataset, 2) / "imagesTr"


@pytest.fixture(scope="module")
def uninterrupted_run(phantom_assets, images, tmp_path_factory):
    out = tmp_path_factory.mktemp("uninterrupted")
    with start_process(build_command(phantom_assets, images, out)) as process:
        start_time = time.monotonic()
        assert "Kept the last weights" in process.communicate()[0]
    return out, time.monotonic() - start_time


def assert_same_result(out, expected):
    assert are_weights_equal(read_weights(out / "model/fold_all"), read_weights(expected / "model/fold_all"))
    assert np.array_equal(
        read_voxels(out / "predictions/mr_01.nii.gz"), read_voxels(expected / "predictions/mr_01.nii.gz")
    )
    assert (out / "scores.csv").read_text() == (expected / "scores.csv").read_text()
    assert not (out / "work").exists()


def test_kills_at_random_times_resume_to_the_same_result(phantom_assets, images, uninterrupted_run, tmp_path):
    (expected, seconds), rng, kill_count = uninterrupted_run, np.random.default_rng(0), 0
    while kill_count < KILL_COUNT:
        out = tmp_path / str(kill_count)
        while not (out / "model").exists():
            with start_process(build_command(phantom_assets, images, out)) as process:
                try:
                    process.communicate(timeout=rng.uniform(0, 0.7 * seconds) if kill_count < KILL_COUNT else None)
                    assert process.returncode == 0
                except subprocess.TimeoutExpired:
                    process.kill()
                    kill_count += 1
        assert_same_result(adapt(phantom_assets, out, images=images, steps=60), expected)


def test_a_full_disk_and_then_ctrl_c_lose_nothing(phantom_assets, images, uninterrupted_run, tmp_path):
    # Preprocessed scans and the prior are within the file size limit; a checkpoint is not.
    max_file_size = phantom_assets.prior.stat().st_size + 99
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_size}, {max_file_size}))"
    result = run_command(build_command(phantom_assets, images, tmp_path, limit), check=False)
    assert result.returncode == 1
    assert "Free some space" in result.stderr
    assert "Traceback" not in result.stderr

    with start_process(build_command(phantom_assets, images, tmp_path)) as process:
        next(line for line in process.stdout if line.startswith("step 40/"))
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[0]
    assert process.returncode != 0
    assert re.search(r"resumed at step [345]0", run_command(build_command(phantom_assets, images, tmp_path)).stdout)
    assert_same_result(tmp_path, uninterrupted_run[0])


def test_a_directory_is_never_left_half_removed(tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()

    def interrupt_rmtree(path, ignore_errors=False):
        if not ignore_errors:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shutil.rmtree", interrupt_rmtree)
        remove_path(tmp_path / "model")
    assert not (tmp_path / "model").exists()
    remove_path(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_two_runs_cannot_share_a_directory(phantom_assets, workspace, tmp_path):
    with lock_directory(tmp_path / "out"), pytest.raises(InputError, match="Another run"):
        adapt(phantom_assets, tmp_path / "out")
    options = {"source": phantom_assets.source, "prior": phantom_assets.paper_prior, "recipe": "paper", "steps": 2}
    nnunet_mlm.prepare(902, **options)
    model_directory = workspace.results / workspace.mr.name / "nnUNetTrainerMLMAdapt__nnUNetMLMPlans__3d_small"
    with lock_directory(model_directory / "fold_all"):
        for start_concurrent_run in (train, lambda: nnunet_mlm.prepare(902, seed=1, **options)):
            with pytest.raises(InputError, match="Another run"):
                start_concurrent_run()


def test_a_run_writes_only_in_its_directory_uses_no_network_and_exports_nothing_private(
    phantom_assets, tmp_path, monkeypatch
):
    images, connections = copy_first_scan(phantom_assets.mr, tmp_path / "scans"), []
    for name in ("connect", "connect_ex", "sendto"):
        monkeypatch.setattr(socket.socket, name, lambda *arguments: connections.append(arguments))

    def read_modification_times():
        # A directory's mtime changes even if a file in it was created and then deleted.
        return {
            path: path.stat().st_mtime_ns
            for directory in (phantom_assets.directory, images)
            for path in [directory, *directory.rglob("*")]
        }

    before = read_modification_times()
    out = adapt(phantom_assets, tmp_path / "out", images=images, source_data=phantom_assets.ct)
    assert (read_modification_times(), connections) == (before, [])
    exported = b"".join(path.read_bytes() for path in hash_files(out / "model"))
    for private in ("mr_00", "ct_00", str(tmp_path), str(phantom_assets.directory), f'"{socket.gethostname()}"'):
        assert private.encode() not in exported
