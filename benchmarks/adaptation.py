"""Dice on real scans for stock nnU-Net, the alternatives, the default and its ablations. Run it again to resume.

python -m benchmarks.adaptation DATA [--tasks abdomen] [--methods stock paper] [--seeds 0 1] [--jobs N]
"""

import numpy as np

from benchmarks.methods import ABLATIONS, DIVERGED, METHODS
from benchmarks.parallel import add_job_arguments, run_jobs
from benchmarks.runs import SOURCE_DOMAIN_METHODS, get_result_path, run_method
from benchmarks.tables import store_table
from benchmarks.tasks import DATASETS, create_parser
from nnunet_mlm.io.files import read_json
from nnunet_mlm.metrics.segmentation import compute_overall_mean

SHIFTED_TASKS = [name for name in DATASETS if name != "no-shift"]
HEADLINE_METHODS = ("source", "default", "fast")
INFARCT_DEVELOPMENT_CASE_COUNT = 15
"""The other cases of that task are not used to choose the recipe."""


def is_applicable(task_name, method_name, seed):
    if seed > 0 and (method_name in ("source", "stock", "z-score", "histogram", "diverged") or task_name == "no-shift"):
        return False
    return task_name != "no-shift" or method_name in ("source", "default", "diverged")


def read_results(output_directory, task_name, method_name):
    """Return the stored results by seed."""
    directory = get_result_path(output_directory, task_name, method_name, 0).parent
    return {int(path.stem[-1]): read_json(path) for path in sorted(directory.glob(f"{method_name}-[0-9].json"))}


def format_mean_dice(results, key="dice", cases=slice(None)):
    """Format the mean over seeds, with its range if there are several."""
    means = [
        compute_overall_mean(dict(sorted(result[key].items())[cases])) for result in results.values() if key in result
    ]
    if not means:
        return ""
    return f"{np.mean(means):.3f}" + (f" ({min(means):.3f} to {max(means):.3f})" if means[1:] else "")


def store_tables(output_directory):
    def format_cell(task, method, **options):
        return format_mean_dice(read_results(output_directory, task, method), **options)

    alternatives = [name for name in METHODS if name not in HEADLINE_METHODS]
    for name, methods in (("alternatives", alternatives), ("ablations", ABLATIONS)):
        rows = [[f"`{method}`", *(format_cell(task, method) for task in SHIFTED_TASKS)] for method in methods]
        if all(any(row[1:]) for row in rows):  # A few methods do not replace the table of all.
            store_table(name, ["method", *SHIFTED_TASKS], rows)

    rows = [
        [
            task,
            *(format_cell(task, method, key="source_domain_dice") for method in SOURCE_DOMAIN_METHODS),
            *(format_cell(task, method) for method in ("default", "default-replay")),
        ]
        for task in SHIFTED_TASKS
        if format_cell(task, "default-replay")
    ]
    if rows:
        columns = ["task", "source domain: the source", "with replay", "target: no replay", "with replay"]
        store_table("source-domain", columns, rows)

    subsets = [(task, task, slice(None)) for task in DATASETS]
    subsets.append(
        ("infarct, the half not used to choose the recipe", "infarct", slice(INFARCT_DEVELOPMENT_CASE_COUNT, None))
    )
    rows = [
        [title, *(format_cell(task, method, cases=cases) for method in HEADLINE_METHODS), len(results)]
        for title, task, cases in subsets
        if (results := read_results(output_directory, task, "default"))
    ]
    if rows:
        store_table("headline", ["task", "the source", "adapted", "with `--recipe fast`", "seeds"], rows)


def main():
    parser = create_parser(__doc__)
    add_job_arguments(parser, list(DATASETS), list(METHODS | DIVERGED | ABLATIONS))
    run_jobs(run_method, args := parser.parse_args(), is_applicable)
    store_tables(args.out)


if __name__ == "__main__":
    main()
