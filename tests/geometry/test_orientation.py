"""Orientation codes."""

import pytest

from nnunet_mlm import InputError
from nnunet_mlm.geometry.orientation import parse_orientation


@pytest.mark.parametrize("text", ["LRS", "LP", "XYZ", "LPSS"])
def test_invalid_orientations_are_refused(text):
    with pytest.raises(InputError, match="such as LPS"):
        parse_orientation(text)
