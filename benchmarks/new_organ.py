"""Segments in MRI an organ that the CT source never saw, from one CT scan in which only that organ is labeled.

python -m benchmarks.new_organ DATA [--organs spleen] [--methods default] [--seeds 0]
"""

from itertools import product

import numpy as np

import nnunet_mlm
from benchmarks.inpainting import train_pancreas_prior
from benchmarks.partial_sources import copy_with_organs, create_task_without_organ
from benchmarks.tables import store_table
from benchmarks.tasks import Task, create_parser, list_cases, read_labels, train_prior_once
from nnunet_mlm.io.files import read_json, write_json
from nnunet_mlm.metrics.segmentation import compute_organ_means, score_directory

# Algorithm 1 retargets an existing output. It gets that of the new organ's neighbor.
NEIGHBORS = {"spleen": "left_kidney", "right_kidney": "liver"}
PAPER_STEP_COUNT = 120
METHODS = ("default", "control", "paper")


def run_method(args, task, organ, method, seed):
    """Return mean Dice by organ. `control` adapts the same source with no organ added."""
    task = create_task_without_organ(task, organ)
    directory, prior, options, aliases = task.directory / f"{method}-{seed}", task.get_prior(), {}, {}
    if method != "control":
        # Each seed has another scan, from among those that the source was trained on.
        dataset = Task.create("abdomen", args.data, args.out).source
        single = copy_with_organs(dataset, [list_cases(dataset)[seed]], [organ], directory / "single")
        options = {"new_organs": single}
        if method == "paper":
            prior, aliases = train_pancreas_prior(args.data, args.out)[0], {NEIGHBORS[organ]: organ}
            options = {"recipe": "paper", "steps": PAPER_STEP_COUNT, "organ_map": aliases}
        prior = train_prior_once(single, directory / "prior.safetensors", start_from=prior, seed=seed)
    images = task.target / "imagesTr"
    out = nnunet_mlm.adapt(source=task.model, images=images, prior=prior, out=directory / "run", seed=seed, **options)
    references = task.target / "labelsTr", read_labels(task.target)
    means = compute_organ_means(score_directory(out / "predictions", read_labels(out / "model"), *references, aliases))
    return {organ: means[NEIGHBORS[organ]]} if aliases else means


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--organs", nargs="+", choices=NEIGHBORS, default=list(NEIGHBORS))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS, help="none only stores the table")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    args = parser.parse_args()
    directory, rows = args.out / "abdomen" / "new-organ-results", []
    for organ, method, seed in product(args.organs, args.methods, args.seeds):
        if not (path := directory / f"{organ}-{method}-{seed}.json").exists():
            write_json(path, run_method(args, Task.create("abdomen", args.data, args.out), organ, method, seed))
    for path in sorted(directory.glob("*.json")):
        (organ, method, seed), means = path.stem.split("-"), read_json(path)
        rows.append([organ, f"`{method}`", seed, means.pop(organ, None), np.mean([*means.values()]) if means else None])
    store_table("new-organ", ["new organ", "method", "seed", "its Dice", "the other three organs"], rows)


if __name__ == "__main__":
    main()
