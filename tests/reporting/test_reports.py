"""`report.html`, in a real browser."""

import csv
import os
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import nnunet_mlm
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.phantoms import SHAPE, SPACING, generate_phantom
from nnunet_mlm.geometry.grid import Grid
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.nnunet.reorientation import Reorientation
from nnunet_mlm.nnunet.scan_dataset import ScanDataset
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.quality.assessment import PredictionAssessment
from nnunet_mlm.quality.summary import MAX_RENDERED_CASES, QualitySummary
from nnunet_mlm.reporting.adaptation_report import RunDetails, write_adaptation_report
from nnunet_mlm.reporting.gallery import render_gallery
from nnunet_mlm.reporting.rendering import PLANES, SLICE_COUNT, get_label_color, render_plane, render_surfaces
from tests.helpers import adapt, compute_mean_dice, save_reoriented, save_voxels

MARKUP_NAME = "<img src=x onerror=document.title='ran'> $\\x$ & é"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    for flag in ["--headless", "--disable-gpu", "--window-size=1100,900", *offline, *as_root]:
        options.add_argument(flag)
    options.add_argument(f"--user-data-dir={tmp_path_factory.mktemp('browser')}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def open_report(browser, page):
    """Open a report, assert that it is self-contained, and return its heading."""
    browser.get(page.as_uri())
    assert browser.execute_script("return document.images.length && [...document.images].every(i => i.naturalWidth)")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    return browser.find_element(By.TAG_NAME, "h1").text


def get_texts(browser, selector):
    return browser.execute_script(f"return [...document.querySelectorAll({selector!r})].map(e => e.textContent)")


def generate_volumes():
    grid = Grid.create_axis_aligned(SHAPE, SPACING, "SPL")
    return [Volume(torch.from_numpy(array)[None], grid) for array in generate_phantom("MR", np.random.default_rng(0))]


def test_the_report_of_an_improved_model_lists_organs_and_cases(browser, phantom_assets, adapted):
    assert open_report(browser, adapted / "report.html").startswith("Adaptation helped")
    assert get_texts(browser, "#organs tbody th") == ["liver", "spleen", "right_kidney", "left_kidney"]
    assert len(get_texts(browser, "article img")) == 5 * 2 * (3 * SLICE_COUNT + 2)
    assert float(get_texts(browser, "#true-dice b")[0]) == pytest.approx(
        compute_mean_dice(adapted / "predictions", phantom_assets.mr), abs=0.005
    )
    rows = sorted(
        csv.DictReader((adapted / "scores.csv").read_text().splitlines()), key=lambda row: float(row["score"])
    )
    assert get_texts(browser, "article h3")[0].startswith(rows[0]["case"])


def test_slices_are_stepped_through_and_a_figure_is_saved(browser, adapted, tmp_path):
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    open_report(browser, adapted / "report.html")
    gallery, numbers = browser.find_element(By.CLASS_NAME, "gallery"), []
    for button in gallery.find_elements(By.TAG_NAME, "input"):
        button.click()
        assert gallery.text.count("slice ") == 2 * 3
        numbers.append(int(re.search(r"axial slice (\d+) of 32", gallery.text)[1]))
    assert numbers == sorted(numbers)
    assert numbers[0] < numbers[-1]
    gallery.find_element(By.LINK_TEXT, "Save figure").click()
    (path,) = WebDriverWait(browser, 20).until(lambda _: list(tmp_path.glob("mr_0?.jpg")))
    assert Image.open(path).size == (1080, 720)


@pytest.mark.parametrize("orientation", ["LPS", "IAR"])
def test_slices_are_numbered_as_in_a_file_with_a_border(phantom_assets, tmp_path, orientation):
    path, source = tmp_path / "a.nii.gz", SourceModel.load(phantom_assets.source)
    voxels = np.zeros((30, 31, 32), np.float32)
    voxels[3:20, 9:29, 5:27], voxels[6, 11, 20] = 100, 200
    save_reoriented(save_voxels(voxels, path), path, orientation)
    dataset = ScanDataset({"a": [path]}, Reorientation.from_orientation(source, "LPS").create_plans())
    (image,) = (dataset.load_case(name).load_image("RAS") for name in dataset.iterate_names(["a"], "Reading"))
    labels = Volume((image.data == image.data.max()).to(torch.uint8), image.grid)
    gallery = render_gallery(image, {"": labels}, 1, [labels], dataset.get_file_grid("a"))
    expected = {"LPS": ["7 of 30", "12 of 31", "21 of 32"], "IAR": ["24 of 30", "20 of 31", "12 of 32"]}[orientation]
    assert [stack[0].caption.split(" slice ")[1] for stack in gallery.slices[""]] == expected


def test_a_diverged_run_is_reported_as_worse(phantom_assets, tmp_path):
    (tmp_path / "diverging.yaml").write_text("extends: paper\nadaptation: {learning_rate: 0.3}")
    out = adapt(
        phantom_assets,
        tmp_path / "out",
        images=phantom_assets.ct / "imagesTr",
        recipe=tmp_path / "diverging.yaml",
        steps=6,
    )
    assert compute_mean_dice(out / "predictions", phantom_assets.ct) < 0.5
    assert re.search(
        r"Adaptation made it worse.*Worse than before: liver.*</header>", (out / "report.html").read_text(), re.S
    )


def test_500_cases_give_a_small_report_sorted_by_score_with_escaped_names(browser, tmp_path):
    image, labels = generate_volumes()
    summary = QualitySummary({MARKUP_NAME: 1, "spleen": 2, "tumor": 3}, {1, 2})
    for case, severity in enumerate(np.random.default_rng(0).permutation(500) / 500):
        before, after = (
            PredictionAssessment(
                labels, {1: {"shape": 3 * severity + extra}, 2: {}}, {1: (-severity, -0.9), 2: (-1, -1)}
            )
            for extra in (1, 0)
        )
        summary.add_case(f"-{case}" if severity < 0.998 else MARKUP_NAME, image, before, after, image.grid)
    assert len(summary.rendered) == MAX_RENDERED_CASES
    write_adaptation_report(tmp_path, summary, {}, RunDetails("", [], load_recipe()))
    assert open_report(browser, tmp_path / "report.html").startswith("Adaptation helped")
    assert browser.title == "Adaptation report"
    assert len(get_texts(browser, "#cases tbody th")) == 500
    assert get_texts(browser, "#cases tbody th")[0] == get_texts(browser, "#organs tbody th")[0] == MARKUP_NAME
    assert (tmp_path / "report.html").stat().st_size < 8e6
    assert "\n'-0," in (tmp_path / "scores.csv").read_text()


def test_the_comparison_report_names_the_better_model(browser, phantom_assets, adapted, tmp_path):
    directories = {MARKUP_NAME: adapted / "predictions", "exact": phantom_assets.mr / "labelsTr"}
    nnunet_mlm.compare(
        directories, reference=phantom_assets.mr / "labelsTr", images=phantom_assets.mr / "imagesTr", out=tmp_path
    )
    assert open_report(browser, tmp_path / "report.html") == f"exact is better than {MARKUP_NAME}."
    assert len(get_texts(browser, "#cases tbody tr")) == 5


def test_the_liver_is_drawn_on_the_left_and_near_the_top():
    labels = generate_volumes()[1]
    axial, coronal, _ = (
        render_plane(None, labels, Grid.create_axis_aligned((1, 1, 1), 288, axes, (0, 0, 30 * (axes[0] == "S"))))
        for axes in PLANES.values()
    )
    front, back = render_surfaces(labels, [labels])

    def locate_liver(pixels):
        hue = pixels / np.linalg.norm(pixels, axis=-1, keepdims=True).clip(min=1)
        return np.argwhere(hue @ get_label_color(1) / np.linalg.norm(get_label_color(1)) > 0.999).mean(0) / len(pixels)

    assert max(locate_liver(axial)[1], *locate_liver(coronal), *locate_liver(front)) < 0.45
    assert locate_liver(back)[1] > 0.55
