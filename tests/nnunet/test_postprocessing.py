import numpy as np
import pytest
from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.postprocessing import remove_connected_components as stock

from nnunet_mlm import InputError
from nnunet_mlm.io.files import write_json
from nnunet_mlm.nnunet.postprocessing import apply_postprocessing, read_postprocessing, write_postprocessing

FUNCTION = stock.remove_all_but_largest_component_from_segmentation


def test_the_steps_come_from_the_json_file_and_match_stock(tmp_path):
    options = [{"labels_or_regions": [(1, 2, 3), (2, 3), 3]}, {"labels_or_regions": (2, 3)}, {"labels_or_regions": 1}]
    directory = tmp_path / "source" / "crossval_results_folds_0_1"
    content = {"postprocessing_fns": [FUNCTION.__name__] * 3, "postprocessing_kwargs": options}
    write_json(directory / "postprocessing.json", content)
    (directory / "postprocessing.pkl").write_text("Loading this would fail.")
    steps = read_postprocessing(directory.parent)
    write_postprocessing(steps, tmp_path / "result")
    assert read_postprocessing(tmp_path / "result") == steps == [[1, 2, 3], [2, 3], [1]]

    labels = np.random.default_rng(0).choice(4, (16, 16, 16), p=[0.79, 0.09, 0.06, 0.06]).astype(np.uint8)
    expected = stock.apply_postprocessing(labels, [FUNCTION] * 3, options)
    assert (expected != labels).any()
    assert np.array_equal(apply_postprocessing(labels, steps), expected)
    written = load_pickle(str(tmp_path / "result/postprocessing.pkl"))
    assert np.array_equal(stock.apply_postprocessing(labels, *written), expected)


def test_a_pickle_alone_is_left_out_and_an_unknown_function_is_refused(tmp_path, caplog):
    (tmp_path / "postprocessing.pkl").write_text("Loading this would fail.")
    assert read_postprocessing(tmp_path) == []
    assert "a pickle can run code" in caplog.text
    write_json(tmp_path / "postprocessing.json", {"postprocessing_fns": ["other"], "postprocessing_kwargs": [{}]})
    with pytest.raises(InputError, match="lists other steps"):
        read_postprocessing(tmp_path)
