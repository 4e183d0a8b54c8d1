import os

import pytest

from nnunet_mlm.runtime.environment import override_environment


def test_variables_are_restored_after_an_exception(monkeypatch):
    monkeypatch.setenv("MLM_TEST_EXISTING", "original")
    monkeypatch.delenv("MLM_TEST_NEW", raising=False)
    with pytest.raises(RuntimeError), override_environment({"MLM_TEST_EXISTING": "1", "MLM_TEST_NEW": "2"}):
        assert (os.environ["MLM_TEST_EXISTING"], os.environ["MLM_TEST_NEW"]) == ("1", "2")
        raise RuntimeError
    assert os.environ["MLM_TEST_EXISTING"] == "original"
    assert "MLM_TEST_NEW" not in os.environ
