from nnunet_mlm.prior.serialization import read_metadata


def test_organs_are_matched_by_name(phantom_assets):
    labels = {"Kidney Left": 1, "tumor": 2, "LIVER": 3}
    assert read_metadata(phantom_assets.paper_prior).match_labels(labels) == {3: 1, 0: 3}


def test_an_alias_maps_a_label_to_another_organ(phantom_assets):
    labels = {"Liver": 1}
    assert read_metadata(phantom_assets.paper_prior).match_labels(labels, {"liver": "spleen"}) == {1: 1}
