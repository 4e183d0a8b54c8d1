"""Matching organ names across label sets."""

import pytest

from nnunet_mlm import InputError
from nnunet_mlm.labels.matching import group_organs, match_organs
from nnunet_mlm.labels.options import parse_organ_map


@pytest.mark.parametrize("name", ["Right Kidney", "kidney_right", "RightKidney", "kidney (R)"])
def test_spelling_variants_match_one_organ(name):
    assert match_organs([name], ["left_kidney", "right_kidney"]) == {name: "right_kidney"}


@pytest.mark.parametrize(
    "aliases", [{"Leber": "liver"}, {"Liver": "leber"}, {"foie": "Leber", "liver": "Leber", "fegato": "Leber"}]
)
def test_aliases_are_symmetric(aliases):
    assert match_organs(["Leber", "Milz"], ["liver", "spleen"], aliases) == {"Leber": "liver"}


@pytest.mark.parametrize(
    "texts", [["left=kidney", "right=kidney"], ["kidney=left", "kidney=right"], ["kidney=left", "right=kidney"]]
)
def test_pairs_that_share_a_name_form_one_group(texts):
    aliases = parse_organ_map(texts)
    groups = group_organs(["left", "liver", "right"], ["liver", "kidney"], aliases)
    assert groups == [(["left", "right"], ["kidney"]), (["liver"], ["liver"])]
    with pytest.raises(InputError, match="pairs kidney with left and right"):
        match_organs(["kidney"], ["left", "right"], aliases)


@pytest.mark.parametrize("texts", [["kidney=tumor", "kidney=kidney"], ["kidney=kidney", "kidney=tumor"]])
def test_a_name_paired_with_itself_stays_in_its_group(texts):
    assert group_organs(["kidney"], ["kidney", "tumor"], parse_organ_map(texts)) == [(["kidney"], ["kidney", "tumor"])]
    assert group_organs(["kidney"], ["kidney", "tumor"], {"kidney": "tumor"}) == [(["kidney"], ["tumor"])]
