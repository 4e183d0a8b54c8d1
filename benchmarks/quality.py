"""The report's verdict and scores against true Dice, on the runs that `benchmarks.adaptation` has finished.

It also prints the score's weights as fitted to those runs.

python -m benchmarks.quality DATA
"""

import numpy as np
from scipy.optimize import least_squares

from benchmarks.runs import ASSESSED_METHODS, get_result_path, read_assessment
from benchmarks.tables import store_table
from benchmarks.tasks import DATASETS, create_parser
from nnunet_mlm.io.files import read_json
from nnunet_mlm.metrics.segmentation import compute_overall_mean
from nnunet_mlm.quality.dice_estimation import IMAGE_WEIGHTS, NETWORK_WEIGHTS, SHAPE_WEIGHTS, estimate_dice
from nnunet_mlm.quality.summary import AdaptationEffect

RANKING_WEIGHT = 3
"""On the errors within one adapted model's masks, which are small beside a failed model's."""


def read_runs(output_directory):
    """Return, by task and method: the assessed cases, and their true Dice before and after."""
    runs = {}
    for task in DATASETS:
        for method in (name for name in ASSESSED_METHODS if name != "fast"):
            source_path, path = (get_result_path(output_directory, task, name, 0) for name in ("source", method))
            if source_path.exists() and path.exists():
                result = read_json(path)
                runs[task, method] = read_assessment(result), read_json(source_path)["dice"], result["dice"]
    return runs


def collect_samples(runs):
    """Return, by task and model with the source among them: each organ's features, true Dice and name."""
    return {
        (task, model): [
            (features, dice[case.name][organ], organ)
            for case in cases
            for organ, features in getattr(case, stage).features.items()
            if not np.isnan(dice[case.name].get(organ, np.nan))
        ]
        for (task, method), (cases, *true_dice) in runs.items()
        for model, stage, dice in zip(("source", method), ("before", "after"), true_dice, strict=True)
    }


def fit_weights(samples, feature_names):
    """Least squares on Dice. Models count equally, except diverged ones, whose errors are no real network's."""

    def compute_residuals(values):
        weights, residuals = dict(zip(feature_names, values, strict=True)), []
        for (_, model), group in samples.items():
            errors = np.array([estimate_dice(features, weights).score - dice for features, dice, _ in group])
            errors /= len(group) ** 0.5
            residuals += [errors] if model != "diverged" else []
            residuals += [RANKING_WEIGHT * (errors - errors.mean())] if model == "default" else []
        return np.concatenate(residuals)

    values = least_squares(compute_residuals, np.full(len(feature_names), 0.5), bounds=(0, np.inf)).x
    return dict(zip(feature_names, values.round(2).tolist(), strict=True))


def compute_correlation(samples, weights):
    """Return Pearson's r between the scores and true Dice."""
    return np.corrcoef([(estimate_dice(features, weights).score, dice) for features, dice, _ in samples], rowvar=False)[
        0, 1
    ]


def main():
    runs = read_runs(create_parser(__doc__).parse_args().out)
    rows = []
    for (task, method), (cases, *true_dice) in runs.items():
        effect, (before, after) = AdaptationEffect.from_cases(cases), map(compute_overall_mean, true_dice)
        estimated = f"{effect.after - effect.before:+.2f}"
        rows.append([task, f"`{method}`", f"{after - before:+.2f}", estimated, effect.outcome])
    store_table("verdicts", ["task", "run", "true change in Dice", "estimated", "verdict"], rows)

    samples, rows = collect_samples(runs), []
    for task in dict.fromkeys(task for task, _ in samples):
        others = {key: group for key, group in samples.items() if key[0] != task}
        network, image = (fit_weights(others, names) for names in (NETWORK_WEIGHTS, IMAGE_WEIGHTS))
        adapted = samples[task, "default"]
        by_organ = [
            f"{organ} {compute_correlation([sample for sample in adapted if sample[2] == organ], network):.2f}"
            for organ in dict.fromkeys(organ for _, _, organ in adapted)
        ]
        error = np.mean([abs(estimate_dice(features, network).score - dice) for features, dice, _ in adapted])
        correlations = (f"{compute_correlation(adapted, each):.2f}" for each in (SHAPE_WEIGHTS, image, network))
        rows.append([task, len(adapted), *correlations, f"{error:.2f}", ", ".join(by_organ)])
    columns = [
        "task",
        "organs",
        "r: mask alone",
        "with the image",
        "the report",
        "its error",
        "its r within each organ",
    ]
    store_table("score-quality", columns, rows)
    print(f"IMAGE_WEIGHTS = {fit_weights(samples, IMAGE_WEIGHTS)}")
    print(f"NETWORK_WEIGHTS = {fit_weights(samples, NETWORK_WEIGHTS)}")


if __name__ == "__main__":
    main()
