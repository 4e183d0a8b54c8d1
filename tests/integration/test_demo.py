import re

import pytest

import nnunet_mlm


@pytest.mark.slow
def test_the_demo_shows_dice_both_reports_and_its_caveat(tmp_path):
    table = nnunet_mlm.demo(tmp_path, source_epochs=1, prior_steps=2, steps=2)
    assert re.search(r"^mean +0\.\d{3} +0\.\d{3}$", table, re.MULTILINE)
    assert "not evidence" in table
    for page in ("adapted", "comparison"):
        assert "data:image/jpeg" in (tmp_path / page / "report.html").read_text()


def test_the_demo_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "before").mkdir()
    with pytest.raises(nnunet_mlm.InputError, match="not the demo's"):
        nnunet_mlm.demo(tmp_path)
