"""Parsing `--labels`."""

import pytest

from nnunet_mlm import InputError
from nnunet_mlm.labels.options import parse_labels_option


@pytest.mark.parametrize(
    "option", ["kidney=3,liver=1,Kidney=2,ignore=9", {"background": 0, "liver": 1, "kidney": [2, 3], "ignore": 9}]
)
def test_the_labels_option_gives_one_organ_several_values(option):
    labels = parse_labels_option(option)
    assert (labels.regions, labels.ignore) == ({"liver": [1], "kidney": [2, 3]}, 9)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("liver=1,spleen=1", "value 1 both liver and spleen"),
        ("liver=1,unnamed_labels=yes", "Set it to skip"),
        ("unnamed_labels=skip", "lists no organ"),
        ("liver=one", "name: number"),
    ],
)
def test_an_invalid_labels_option_is_refused(option, cause):
    with pytest.raises(InputError, match=cause):
        parse_labels_option(option)
