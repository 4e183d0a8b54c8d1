"""Runs the commands of docs/tutorial.md as written."""

import os
import re
from pathlib import Path

from tests.helpers import copy_first_scan, run_command


def test_the_tutorials_commands_run(phantom_assets, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
    settings, *blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    values = {
        "MODEL": phantom_assets.source,
        "MASKS": phantom_assets.ct,
        "SCANS": copy_first_scan(phantom_assets.mr, tmp_path / "new scans"),
        "LABELS": phantom_assets.mr / "labelsTr",
        "FOLD": "all",
        "DEVICE": "cpu",
    }
    assert set(re.findall(r"^(\w+)=", settings, re.MULTILINE)) == set(values)
    script = re.sub(
        r"nnunet-mlm (train-prior|adapt)", rf"\g<0> --recipe {phantom_assets.recipe} --steps 2", "".join(blocks)
    )
    script = script.replace("modelfolder", "modelfolder -npp 1 -nps 1")
    run_command(
        ["bash", "-ec", f"cd {tmp_path}\n{script}"], **{name: os.fspath(value) for name, value in values.items()}
    )
    for output in ("adapted/report.html", "scores.csv", "refined/mr_00.nii.gz", "comparison/summary.csv"):
        assert (tmp_path / output).stat().st_size > 100
