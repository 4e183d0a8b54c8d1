"""What converting a source to the reorienting reader costs, under stock prediction on its own held-out cases.

python -m benchmarks.reorientation DATA
"""

import time

import nnunet_mlm
from benchmarks.tables import store_table
from benchmarks.tasks import Task, create_parser
from nnunet_mlm.metrics.segmentation import compute_overall_mean
from nnunet_mlm.nnunet.baseline import predict_stock


def measure_task(task):
    images, directory = task.held_out / "imagesTr", task.directory / "reorientation"
    nnunet_mlm.adapt(source=task.model, images=images, prior=task.get_prior(), out=directory, steps=0)
    cells = [task.name]
    for name, model, fold in (("source", task.model, task.fold), ("converted", directory / "model", "all")):
        start_time = time.monotonic()
        predict_stock(model, images, directory / name, fold)
        seconds = time.monotonic() - start_time
        cells += [
            f"{compute_overall_mean(task.score_predictions(directory / name, task.held_out)):.4f}",
            f"{seconds:.0f}",
        ]
    return cells


def main():
    args = create_parser(__doc__).parse_args()
    rows = [measure_task(Task.create(name, args.data, args.out)) for name in ("abdomen", "reversed", "prostate")]
    store_table("reorientation", ["task", "source: Dice", "seconds", "converted: Dice", "seconds"], rows)


if __name__ == "__main__":
    main()
