"""Dice with no masks, with a few target labels, and with all of them, through the Python functions.

python -m benchmarks.user_jobs DATA [--recipe fast] [--tasks abdomen] [--methods no-masks] [--seeds 0 1] [--jobs N]
"""

import shutil
from itertools import product

import numpy as np
import yaml

import nnunet_mlm
from benchmarks.adaptation import SHIFTED_TASKS, format_mean_dice, read_results
from benchmarks.methods import METHODS, MILD_AUGMENTATION
from benchmarks.parallel import add_job_arguments, run_jobs
from benchmarks.runs import get_result_path, read_assessment, run_method
from benchmarks.tables import store_table
from benchmarks.tasks import create_parser, link_cases, list_cases
from nnunet_mlm.io.files import write_json
from nnunet_mlm.metrics.segmentation import compute_nan_mean, compute_overall_mean
from nnunet_mlm.quality.summary import sort_by_score

RECIPES = ("default", "fast")
LABEL_METHODS = ["worst-1", "worst-2", "worst-4", "random-1", "random-2", "random-4", "fine-tuning-2"]
CURVE_TASKS = ("prostate", "infarct")
"""The other tasks run only the methods with the report's two worst scans."""
SUPERVISED_FOLD_COUNT, SUPERVISED_STEP_COUNT = 4, 4000


def is_applicable(task_name, method_name, seed):
    if method_name == "supervised":
        return seed == 0
    return task_name in CURVE_TASKS or method_name in ("no-masks", "worst-2", "fine-tuning-2")


class UserJobs:
    """Runs the jobs with one recipe. Its label-free run with masks is their baseline."""

    def __init__(self, recipe):
        self.recipe, self.step_count = recipe, METHODS[recipe].step_count

    def adapt(self, task, directory, seed, **changes):
        """Return the directory of the predictions."""
        options = {
            "source": task.model,
            "source_orientation": task.source_orientation,
            "images": task.target / "imagesTr",
            "recipe": self.recipe,
            "steps": self.step_count,
        }
        return nnunet_mlm.adapt(out=directory / "adapted", seed=seed, **options | changes) / "predictions"

    def fine_tune(self, task, directory, seed, cases, step_count):
        """Train on the target's `cases` alone, and return the directory of the predictions for its other cases."""
        labeled = link_cases(task.target, cases, directory / "labeled")
        others = link_cases(task.target, sorted(set(list_cases(task.target)) - set(cases)), directory / "others")
        content = {
            "extends": self.recipe,
            "adaptation": {"target_augmentation": MILD_AUGMENTATION, "result": "teacher"},
        }
        (recipe := directory / "recipe.yaml").write_text(yaml.safe_dump(content))
        options = {
            "prior": task.get_prior(self.recipe),
            "target_labels": labeled,
            "recipe": recipe,
            "steps": step_count,
        }
        model = self.adapt(task, directory, seed, images=labeled / "imagesTr", **options).with_name("model")
        return nnunet_mlm.predict(
            model=model, images=others / "imagesTr", out=directory / "predictions", overwrite=True
        )

    def select_cases(self, task, method_name, seed):
        """Return the cases to label: random ones, or the first in the report of the label-free run."""
        selection, count = method_name.rsplit("-", 1)
        if selection == "random":
            return np.random.default_rng(seed).permutation(list_cases(task.target))[: int(count)].tolist()
        return [case.name for case in sort_by_score(read_assessment(run_method(task, self.recipe, seed)))[: int(count)]]

    def run_job(self, task, method_name, seed):
        path = get_result_path(task.directory.parent, task.name, f"{self.recipe}-{method_name}", seed)
        directory, labeled = task.directory / path.stem, []
        if path.exists():
            return
        if method_name == "no-masks":
            predictions = self.adapt(task, directory, seed)
        elif method_name == "supervised":
            cases, predictions = list_cases(task.target), directory / "predictions"
            for fold in range(SUPERVISED_FOLD_COUNT):
                training = sorted(set(cases) - set(cases[fold::SUPERVISED_FOLD_COUNT]))
                predicted = self.fine_tune(task, directory / f"fold-{fold}", seed, training, SUPERVISED_STEP_COUNT)
                shutil.copytree(predicted, predictions, dirs_exist_ok=True)
        elif method_name.startswith("fine-tuning"):
            labeled = self.select_cases(task, method_name, seed)
            predictions = self.fine_tune(task, directory, seed, labeled, self.step_count)
        else:
            labeled = self.select_cases(task, method_name, seed)
            labels = link_cases(task.target, labeled, directory / "labeled")
            predictions = self.adapt(task, directory, seed, prior=task.get_prior(self.recipe), target_labels=labels)
        dice = task.score_predictions(predictions, task.target)
        write_json(path, {"dice": {case: organs for case, organs in dice.items() if case not in labeled}})


def compute_mean_dice(results):
    return compute_nan_mean(compute_overall_mean(result["dice"]) for result in results.values())


def store_tables(output_directory):
    mask_rows, label_rows = [], []
    for recipe, task in product(RECIPES, SHIFTED_TASKS):
        source, baseline, no_masks = (
            read_results(output_directory, task, name) for name in ("source", recipe, f"{recipe}-no-masks")
        )
        if source and no_masks:
            before, after, baseline_after = map(compute_mean_dice, (source, no_masks, baseline))
            fraction = f"{(after - before) / (baseline_after - before):.0%}" if baseline else ""
            mask_rows.append([f"`{recipe}`", task, *map(format_mean_dice, (source, no_masks, baseline)), fraction])
        for method in (*LABEL_METHODS, "supervised"):
            if results := read_results(output_directory, task, f"{recipe}-{method}"):
                label_free = {
                    seed: {"dice": {case: baseline[seed]["dice"][case] for case in result["dice"]}}
                    for seed, result in results.items()
                    if seed in baseline
                }
                label_rows.append([f"`{recipe}`", task, f"`{method}`", *map(format_mean_dice, (results, label_free))])
    if mask_rows:
        store_table("no-masks", ["recipe", "task", "the source", "no masks", "with masks", "of the gain"], mask_rows)
    if label_rows:
        store_table("target-labels", ["recipe", "task", "method", "Dice", "no labels, same scans"], label_rows)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--recipe", choices=RECIPES, default="default")
    add_job_arguments(parser, SHIFTED_TASKS, ["no-masks", *LABEL_METHODS, "supervised"])
    args = parser.parse_args()
    run_jobs(UserJobs(args.recipe).run_job, args, is_applicable)
    store_tables(args.out)


if __name__ == "__main__":
    main()
