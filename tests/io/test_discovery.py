"""Each case in a directory is read or refused by name."""

import re

import numpy as np
import pytest

from nnunet_mlm import InputError
from nnunet_mlm.io.discovery import find_masks, list_volume_files
from nnunet_mlm.io.scans import find_scans, inspect_scan
from tests.helpers import save_voxels


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize("find", [find_masks, find_scans])
@pytest.mark.parametrize(
    "name",
    [
        *("b.hdr", "b.img.gz", "b.DCM", "b.mgz", "b.tif", "b.nii.bz2", "b.nrrd.gz"),
        *("site2/b.nii.gz", "site2/patient/series/1.dcm"),
    ],
)
def test_other_formats_and_subdirectories_are_refused_by_name(tmp_path, find, name):
    create_files(tmp_path, "a.nii.gz", name)
    with pytest.raises(InputError, match=re.escape(name)):
        find(tmp_path)
    assert list_volume_files(tmp_path) == [tmp_path / "a.nii.gz"]


def test_dicom_files_without_an_extension_are_refused_as_masks_in_one_short_message(tmp_path):
    for index in range(25):
        (tmp_path / f"IM{index:02}").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(InputError, match=r"unsupported format: IM00, .*IM09 and 15 more"):
        find_masks(tmp_path)


@pytest.mark.parametrize("name", ["b.nii.gz", "site2"])
def test_a_broken_symbolic_link_is_refused(tmp_path, name):
    create_files(tmp_path, "a.nii.gz")
    (tmp_path / name).symlink_to("missing")
    with pytest.raises(InputError, match=f"broken symbolic links: {name} -> missing"):
        find_masks(tmp_path)
    assert list_volume_files(tmp_path) == [tmp_path / "a.nii.gz"]


def test_other_files_and_link_cycles_are_ignored(tmp_path, caplog):
    create_files(tmp_path, "a.nii.gz", "a.npz", "a.pkl", "a.png", "dataset.json", "README", "scores.csv")
    create_files(tmp_path, "logs/run.txt", ".b.mhd", ".partial-1/b.nii.gz", "__MACOSX/._b.nii.gz")
    (tmp_path / "logs" / "parent").symlink_to(tmp_path)
    (tmp_path / "linked.nii.gz").symlink_to("a.nii.gz")
    assert list(find_masks(tmp_path)) == ["a", "linked"]
    assert not caplog.text


def test_an_output_directory_is_skipped_by_name_unless_it_has_another_case(tmp_path, caplog):
    create_files(tmp_path, "a_0000.nii.gz", "b.nrrd", "postprocessed/b.nrrd", "adapted/predictions/a.nii.gz")
    assert list(find_scans(tmp_path)) == ["a", "b"]
    assert f"Skipping {tmp_path / 'postprocessed'}" in caplog.text
    create_files(tmp_path, "postprocessed/c.nrrd")
    with pytest.raises(InputError, match=r"postprocessed/c\.nrrd"):
        find_scans(tmp_path)


def test_hidden_files_are_skipped_and_duplicate_stems_are_refused(tmp_path):
    for name in (".DS_Store", "._a.nii.gz", "a.nii.gz", "B.NII.GZ"):
        (tmp_path / name).touch()
    assert set(find_masks(tmp_path)) == {"a", "B"}
    (tmp_path / "a_seg.nrrd").touch()
    with pytest.raises(InputError, match="looks like the mask of a"):
        find_scans(tmp_path)
    (tmp_path / "a.nii").touch()
    with pytest.raises(InputError, match="have one name"):
        find_masks(tmp_path)


def test_a_skipped_channel_is_refused(tmp_path):
    for name in ("a_0000", "a_0002"):
        save_voxels(np.random.default_rng(0).random((8, 9, 10), np.float32), tmp_path / f"{name}.nii")
    with pytest.raises(InputError, match="takes 2 channel"):
        inspect_scan(find_scans(tmp_path)["a"], 2)
