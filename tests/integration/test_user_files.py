"""No command deletes or replaces a file that it did not write."""

import errno
import shutil
import socket

import pytest

import nnunet_mlm
from nnunet_mlm import InputError
from nnunet_mlm.io.files import LEASE_NAME, lock_directory, write_json
from nnunet_mlm.io.outputs import MANIFEST_NAME, OutputDirectory
from tests.helpers import adapt, copy_first_scan, hash_files, keep_first_cases, run_command, train


def add_notes(directory):
    """Put a user's file in `directory` and in each of its subdirectories. Returns their paths."""
    paths = [parent / "notes.txt" for parent in (directory, *filter(lambda path: path.is_dir(), directory.rglob("*")))]
    for path in paths:
        path.write_text("mine")
    return paths


def assert_unchanged(notes):
    assert [path for path in notes if not path.is_file() or path.read_text() != "mine"] == []


def test_adapt_keeps_the_users_files_when_it_resumes_repeats_and_overwrites(phantom_assets, tmp_path, monkeypatch):
    out, options = tmp_path / "out", {"images": copy_first_scan(phantom_assets.ct, tmp_path / "scans"), "steps": 0}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("nnunet_mlm.nnunet.adaptation_trainer.nnUNetTrainerMLMAdapt.write_report", lambda *_: 1 / 0)
        adapt(phantom_assets, out, **options)
    notes = add_notes(out)
    for changes in ({}, {}, {"overwrite": True, "seed": 1}):
        adapt(phantom_assets, out, **options | changes)
        assert_unchanged(notes)
        assert {path.name for path in hash_files(out / "work")} == {"notes.txt"}
        notes = add_notes(out)

    (out / "predictions/ct_00.nii.gz").write_text("corrected")
    before = hash_files(out)
    with pytest.raises(InputError, match=r"ct_00\.nii\.gz: nnunet-mlm did not write it, or it was changed"):
        adapt(phantom_assets, out, **options, overwrite=True)
    assert hash_files(out) == before


@pytest.mark.parametrize("record", [{"identity": "theirs"}, {"tool": "other"}, ["a", "list"]])
def test_adapt_rejects_another_tools_run(phantom_assets, tmp_path, record):
    for name in ("run.json", "model/plans.json", "predictions/a.json"):
        write_json(tmp_path / name, record)
    before = hash_files(tmp_path)
    with pytest.raises(InputError, match=r"run\.json exists, and nnunet-mlm did not write it"):
        adapt(phantom_assets, tmp_path, overwrite=True)
    assert hash_files(tmp_path) == before


def test_overwrite_replaces_no_input_and_no_file_of_the_users(phantom_assets, tmp_path):
    dataset = shutil.copytree(phantom_assets.ct, tmp_path / "dataset")
    masks = dataset / "labelsTr"
    shutil.copytree(masks, tmp_path / "corrected")
    for name in ("patients.csv", "report.html"):
        (tmp_path / name).write_text("case,age\n")
    before, options = hash_files(tmp_path), {"prior": phantom_assets.prior, "overwrite": True}
    for command in (
        lambda: nnunet_mlm.train_prior(dataset, dataset / "dataset.json", steps=1, overwrite=True),
        lambda: nnunet_mlm.score(masks, out=tmp_path / "patients.csv", **options),
        lambda: nnunet_mlm.refine(masks, out=tmp_path / "corrected", **options),
        lambda: nnunet_mlm.compare({"same": masks}, reference=masks, out=tmp_path, overwrite=True),
    ):
        with pytest.raises(InputError, match="never replaced"):
            command()
    assert hash_files(tmp_path) == before


def test_prepare_and_validation_keep_the_users_files(phantom_assets, workspace):
    options = {"source": phantom_assets.source, "prior": phantom_assets.paper_prior, "recipe": "paper", "steps": 0}
    keep_first_cases(workspace.mr, 2)
    write_json(workspace.preprocessed / workspace.mr.name / "nnUNetMLMMine.json", {"configurations": {}})
    with pytest.raises(InputError, match="did not write it"):
        nnunet_mlm.prepare(902, plans_name="nnUNetMLMMine", **options)
    nnunet_mlm.prepare(902, **options)
    notes = add_notes(workspace.preprocessed / workspace.mr.name)
    (workspace.mr / "imagesTr/mr_01_0000.nii.gz").unlink()
    nnunet_mlm.prepare(902, **options)
    notes += add_notes(train())
    train(only_run_validation=True)
    assert_unchanged(notes)


def test_a_manifest_cannot_name_files_outside_its_directory(tmp_path):
    write_json(tmp_path / "out" / MANIFEST_NAME, {"version": 1, "files": {"model/../../mine": []}})
    with pytest.raises(InputError, match="is damaged"):
        OutputDirectory(tmp_path / "out").remove_owned_files(["model"])


def test_without_flock_a_live_lease_excludes_and_a_stale_one_expires(tmp_path, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "no flock")

    monkeypatch.setattr("fcntl.flock", raise_enosys)
    monkeypatch.setattr("nnunet_mlm.io.files.LEASE_SECONDS", 1.0)
    with lock_directory(tmp_path):
        lease = (tmp_path / LEASE_NAME).read_text()
        with pytest.raises(InputError, match="Another run"), lock_directory(tmp_path):
            pass
    # As a run that was killed on another host leaves it.
    (tmp_path / LEASE_NAME).write_text(lease.replace(socket.gethostname(), "another-host"))
    with lock_directory(tmp_path):
        assert "another-host" not in (tmp_path / LEASE_NAME).read_text()


def test_a_repeated_option_is_rejected(phantom_assets):
    result = run_command(
        ["nnunet-mlm", "prepare", 902, "--source-data", phantom_assets.ct, f"--source-data={phantom_assets.mr}"],
        check=False,
    )
    assert (result.returncode, "--source-data is given 2 times" in result.stderr) == (2, True)
