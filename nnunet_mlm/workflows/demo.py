"""`demo`: the whole method on generated phantoms."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from nnunet_mlm.data.phantoms import write_phantoms
from nnunet_mlm.errors import InputError
from nnunet_mlm.io.files import lock_directory
from nnunet_mlm.io.outputs import OutputDirectory
from nnunet_mlm.metrics.comparison import Comparison
from nnunet_mlm.metrics.segmentation import compute_organ_means
from nnunet_mlm.nnunet.baseline import predict_stock, preprocess_small_configuration, train_small_model
from nnunet_mlm.nnunet.paths import RAW, get_root_directory, use_workspace
from nnunet_mlm.workflows.adaptation import adapt
from nnunet_mlm.workflows.comparison import compare
from nnunet_mlm.workflows.priors import train_prior

_logger = logging.getLogger(__name__)
CAVEAT = "Phantoms show that the pipeline runs. They are not evidence that it works on real scans."
_LOG_NAME = "stock-nnunet.log"
_SOURCE_CASE_COUNT, _TARGET_CASE_COUNT = 12, 8


def demo(out: str | Path = "demo", *, source_epochs: int = 4, prior_steps: int = 800, steps: int = 400) -> str:
    """Train a source model and a prior on CT-like phantoms, and adapt the model to MR-like phantoms.

    Args:
        out: The output directory. It must be empty, or the output of an earlier demo.
        source_epochs: The number of training epochs of the source model.
        prior_steps: The number of training steps of the prior.
        steps: The number of adaptation steps.

    Returns:
        A text table of Dice before and after adaptation, followed by the reports' paths.
    """
    out = Path(out)
    outputs = OutputDirectory(out)
    if out.exists() and any(out.glob("[!.]*")) and not outputs.list_recorded_files([_LOG_NAME]):
        raise InputError(f"{out} contains files that are not the demo's. Delete it, or choose another --out.")

    _logger.info("1/4 Generating phantoms, and training stock nnU-Net on the CT-like ones (about a minute)")
    with (
        lock_directory(out),
        outputs.stage_files() as staging,
        use_workspace(staging / "nnunet"),
        _redirect_output(staging / _LOG_NAME),
    ):
        ct = write_phantoms(get_root_directory(RAW) / "Dataset901_PhantomCT", "CT", _SOURCE_CASE_COUNT, seed=1)
        mr = write_phantoms(get_root_directory(RAW) / "Dataset902_PhantomMR", "MR", _TARGET_CASE_COUNT, seed=2)
        preprocess_small_configuration(901)
        source = train_small_model(901, source_epochs)
        predict_stock(source, mr / "imagesTr", staging / "before")
        outputs.remove_owned_files(["nnunet", "before"])
    ct, mr, source = (out / path.relative_to(staging.resolve()) for path in (ct, mr, source))
    _logger.info("2/4 Training the shape prior on the masks")
    prior = train_prior(ct, out / "prior.safetensors", steps=prior_steps, overwrite=True)
    _logger.info("3/4 Adapting to the MR-like phantoms, without their labels")
    adapted = adapt(
        source=source, images=mr / "imagesTr", prior=prior, out=out / "adapted", steps=steps, overwrite=True
    )
    _logger.info("4/4 Scoring")
    predictions = {"before": out / "before", "after": adapted / "predictions"}
    comparison = compare(
        predictions, reference=mr / "labelsTr", images=mr / "imagesTr", out=out / "comparison", overwrite=True
    )
    report_lines = [f"Without labels: {adapted / 'report.html'}", f"With labels: {out / 'comparison' / 'report.html'}"]
    return "\n".join(["", *_format_table(comparison), "", *report_lines, CAVEAT])


@contextmanager
def _redirect_output(path: Path) -> Iterator[None]:
    with path.open("a") as log, redirect_stdout(log), redirect_stderr(log):
        yield


def _format_table(comparison: Comparison) -> list[str]:
    columns = [
        compute_organ_means(comparison.get_scores(name)) | {"mean": comparison.mean_dice(name)}
        for name in comparison.metrics
    ]
    lines = [f"{'Dice':<14}" + "".join(f"{name:>8}" for name in comparison.metrics)]
    return lines + [f"{name:<14}" + "".join(f"{column[name]:8.3f}" for column in columns) for name in columns[0]]
