import pkgutil
import re
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.helpers import run_command

ROOT = Path(__file__).parent.parent


def test_the_wheel_contains_the_recipes_the_trainers_and_their_registration(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {f"nnunet_mlm/plans/{path.name}" for path in (ROOT / "plans").iterdir()} <= names
    assert {f"nnunet_mlm_trainers/{path.name}" for path in (ROOT / "trainers").glob("*.py")} <= names
    assert {"nnunet_mlm_trainers.pth", "nnunet_mlm_trainers.start"} <= names
    assert not any(name.startswith(("nnunetv2/", "tests/", "benchmarks/")) for name in names)


def test_nnunet_finds_stock_and_plugin_trainers_in_a_fresh_process():
    names = ["nnUNetTrainerNoMirroring", "nnUNetTrainerMLM", "nnUNetTrainerMLMAdapt"]
    script = (
        "from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name as find_trainer\n"
        f"print([find_trainer(name).__name__ for name in {names}])"
    )
    assert run_command([sys.executable, "-c", script]).stdout.splitlines()[-1] == str(names)


def test_the_start_file_names_the_function_that_the_pth_file_calls():
    entry_point = (ROOT / "trainers/nnunet_mlm_trainers.start").read_text().strip()
    assert pkgutil.resolve_name(entry_point).__name__ == "register_trainer_directory"
    assert f"{entry_point.replace(':', '.')}()" in (ROOT / "trainers/nnunet_mlm_trainers.pth").read_text()


def test_the_constraints_file_contains_only_versions():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    assert lines
    assert [line for line in lines if not re.fullmatch(r"[\w.-]+==[\w.]+", line)] == []
