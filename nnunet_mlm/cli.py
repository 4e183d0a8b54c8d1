"""The `nnunet-mlm` command. Each subcommand parses its arguments, calls its Python function and prints the result."""

import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import nnunet_mlm
from nnunet_mlm.errors import format_error
from nnunet_mlm.labels.options import parse_organ_map, parse_pairs
from nnunet_mlm.runtime.allocator import reuse_freed_memory
from nnunet_mlm.runtime.console import configure_console_logging

app = typer.Typer(
    help=nnunet_mlm.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class _StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which the parser would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                ctx.fail(f"{parameter.opts[0]} is given {count} times, but takes one value. Give it once.")
        return super().parse_args(ctx, args)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nnunet-mlm {import_module('importlib.metadata').version('nnunet-mlm')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    # Declares `--version`, which its own callback handles. A docstring would replace the help text.
    pass


def _validate_recipe(recipe: str | None) -> str | None:
    """Raise `InputError` for an invalid recipe before torch is imported, which takes seconds."""
    if recipe is not None:
        import_module("nnunet_mlm.config.loading").load_recipe(recipe)
    return recipe


Dataset = Annotated[str, Argument(help="A dataset's number or name in nnUNet_raw.")]
Source = Annotated[Path, Option(exists=True, help="A trained nnU-Net's model directory, or its zip.")]
Prior = Annotated[Path | None, Option(exists=True, help="A prior's file, or nnUNetTrainerMLM's results directory.")]
Masks = Annotated[Path | None, Option(exists=True, file_okay=False, help="Instead of --prior: masks to train one on.")]
SourceData = Annotated[Path | None, Option(exists=True, file_okay=False, help="The source's labeled raw dataset.")]
NewOrgans = Annotated[Path | None, Option(exists=True, file_okay=False, help="A labeled scan of organs to add.")]
TargetLabels = Annotated[
    Path | None, Option(exists=True, file_okay=False, help="Masks of a few target scans, to train on.")
]
AllFolds = Annotated[bool, Option("--all-folds", help="Adapt every fold of the source, and keep its ensemble.")]
StartFrom = Annotated[
    Path | None, Option("--from", exists=True, help="A prior to fine-tune, on as little as one mask.")
]
Orientation = Annotated[str | None, Option(help="The orientation of the source's training scans, such as LPS.")]
Recipe = Annotated[str | None, Option(callback=_validate_recipe, help="A built-in recipe's name, or a YAML file.")]
Steps = Annotated[int | None, Option(min=0, help="Training steps, all stages together. Default: the recipe's.")]
Seed = Annotated[int | None, Option(min=0, help="Default: the recipe's, which is 0.")]
PlansName = Annotated[str, Option(help="The plans' name. Runs under different names are kept apart.")]
Fold = Annotated[str | None, Option(help="The source's fold to adapt. All folds give the first pseudo-labels.")]
OrganMap = Annotated[list[str] | None, Option(metavar="NAME=NAME", help="Two names of one organ. Repeat it for more.")]
Predictions = Annotated[Path, Argument(exists=True, file_okay=False, help="A directory of masks, from any tool.")]
TrainedPrior = Annotated[Path, Option(exists=True, help="A prior's file, or nnUNetTrainerMLM's results directory.")]
Labels = Annotated[str | None, Option(help="The masks' label names: a dataset.json, or liver=1,spleen=2.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU, if there is one.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]


def _parse_options(options: dict[str, Any]) -> dict[str, Any]:
    pairs = [pair for text in options["organ_map"] or () for pair in text.split(",")]
    return options | {"organ_map": parse_organ_map(pairs)}


@app.command(cls=_StrictCommand)
def train_prior(
    dataset_folder: Annotated[Path, Argument(exists=True, file_okay=False, help="Contains dataset.json and labelsTr.")],
    out: Annotated[Path, Option(help="The prior's file, such as prior.safetensors.")],
    start_from: StartFrom = None,
    recipe: Recipe = None,
    steps: Steps = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Train a shape prior from masks."""
    print(f"The prior is {nnunet_mlm.train_prior(**locals())}")


@app.command(cls=_StrictCommand)
def adapt(
    source: Source,
    images: Annotated[Path, Option(exists=True, file_okay=False, help="The unlabeled scans.")],
    out: Annotated[Path, Option(help="A directory for the model and its predictions.")],
    prior: Prior = None,
    masks: Masks = None,
    fold: Fold = None,
    source_data: SourceData = None,
    new_organs: NewOrgans = None,
    target_labels: TargetLabels = None,
    all_folds: AllFolds = False,
    source_orientation: Orientation = None,
    organ_map: OrganMap = None,
    recipe: Recipe = None,
    steps: Steps = None,
    seed: Seed = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Adapt a model to a directory of scans, and segment them."""
    nnunet_mlm.adapt(**_parse_options(locals()))
    print(f"The model is {out / 'model'}, and its predictions are in {out / 'predictions'}")
    print(f"See {out / 'report.html'}")


@app.command(cls=_StrictCommand)
def predict(
    model: Source,
    images: Annotated[Path, Option(exists=True, file_okay=False, help="The scans.")],
    out: Annotated[Path, Option(help="A directory for the masks, the scores and the report.")],
    prior: Prior = None,
    source_orientation: Orientation = None,
    organ_map: OrganMap = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Segment new scans, and estimate each mask's Dice."""
    print(f"The results are in {nnunet_mlm.predict(**_parse_options(locals()))}")


@app.command(cls=_StrictCommand)
def prepare_prior(
    dataset: Dataset,
    start_from: StartFrom = None,
    recipe: Recipe = None,
    steps: Steps = None,
    seed: Seed = None,
    plans_name: PlansName = "nnUNetMLMPriorPlans",
) -> None:
    """Prepare a dataset's masks for nnUNetTrainerMLM."""
    print(f"Next, run:\n{nnunet_mlm.prepare_prior(**locals())}")


@app.command(cls=_StrictCommand)
def prepare(
    dataset: Dataset,
    source: Source,
    prior: Prior = None,
    masks: Masks = None,
    fold: Fold = None,
    source_data: SourceData = None,
    new_organs: NewOrgans = None,
    target_labels: TargetLabels = None,
    all_folds: AllFolds = False,
    source_orientation: Orientation = None,
    organ_map: OrganMap = None,
    recipe: Recipe = None,
    steps: Steps = None,
    seed: Seed = None,
    plans_name: PlansName = "nnUNetMLMPlans",
    device: Device = None,
) -> None:
    """Prepare a dataset's images for nnUNetTrainerMLMAdapt."""
    print(f"Next, run:\n{nnunet_mlm.prepare(**_parse_options(locals()))}")


@app.command(cls=_StrictCommand)
def train(
    dataset: Annotated[str, Argument(help="A prepared dataset's number or name.")],
    fold: Annotated[str, Option(help="The target's fold.")] = "all",
    plans_name: Annotated[str, Option(help="As given to prepare or prepare-prior.")] = "nnUNetMLMPlans",
    device: Device = None,
) -> None:
    """Run or resume a prepared dataset's training. Under torchrun, it runs distributed."""
    nnunet_mlm.train(**locals())


@app.command(cls=_StrictCommand)
def score(
    predictions: Predictions,
    prior: TrainedPrior,
    out: Annotated[Path, Option(help="A CSV file.")] = Path("scores.csv"),
    images: Annotated[Path | None, Option(exists=True, file_okay=False, help="The scans, for closer scores.")] = None,
    labels: Labels = None,
    organ_map: OrganMap = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Estimate each mask's Dice, without labels."""
    rows = nnunet_mlm.score(**_parse_options(locals()))
    print(f"{sum(bool(row.reason) for row in rows)} of {len(rows)} organs score low. The scores are in {out}")


@app.command(cls=_StrictCommand)
def refine(
    predictions: Predictions,
    prior: TrainedPrior,
    out: Annotated[Path, Option(help="A directory for the corrected masks.")],
    labels: Labels = None,
    organ_map: OrganMap = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Remove stray components, correct swapped labels and fill cavities in masks."""
    changed_cases = nnunet_mlm.refine(**_parse_options(locals()))
    print(f"Changed {len(changed_cases)} mask(s). All are in {out}, and the edits in {out / 'edits.csv'}")


@app.command(cls=_StrictCommand)
def compare(
    predictions: Annotated[list[str], Argument(metavar="NAME=DIRECTORY...", help="The first is the baseline.")],
    reference: Annotated[Path, Option(exists=True, file_okay=False, help="Reference masks of some or all cases.")],
    out: Annotated[Path, Option(help="A directory for the report and the CSV files.")] = Path("comparison"),
    images: Annotated[Path | None, Option(exists=True, file_okay=False, help="The scans, for the report.")] = None,
    labels: Annotated[
        list[str] | None, Option(help="Label names, as for score. Prefix NAME: or reference: for one directory.")
    ] = None,
    organ_map: OrganMap = None,
    tolerance: Annotated[float, Option(min=0, help="The surface Dice tolerance, in millimeters.")] = 2.0,
    overwrite: Overwrite = False,
) -> None:
    """Score directories of predictions against reference masks."""
    options: dict[str, Any] = _parse_options(locals()) | {"predictions": parse_pairs(predictions, "compare")}
    print(f"{nnunet_mlm.compare(**options)}\nSee {out / 'report.html'}")


@app.command(cls=_StrictCommand)
def demo(out: Annotated[Path, Option(help="A directory for the phantoms, models and reports.")] = Path("demo")) -> None:
    """Run the whole method on generated phantoms."""
    print(nnunet_mlm.demo(out))


def main() -> None:
    """Run the command line. An `InputError` or `OSError` exits with status 1 and no traceback."""
    configure_console_logging()
    reuse_freed_memory()
    try:
        app()
    except (nnunet_mlm.InputError, OSError) as error:
        sys.exit(format_error(error))
