"""The paper's comparison (Table 2) and its ablation (Table 4), on the abdomen task in short runs.

python -m benchmarks.paper_tables DATA [--rows vae all] [--seeds 0 1]
"""

from functools import partial
from itertools import product

from benchmarks import alternative_losses
from benchmarks.adaptation import format_mean_dice, read_results
from benchmarks.methods import Method
from benchmarks.runs import build_trainer, get_result_path, train_and_predict
from benchmarks.tables import store_table
from benchmarks.tasks import Task, create_parser
from nnunet_mlm.adaptation.losses import LOSS_FUNCTIONS
from nnunet_mlm.io.files import write_json
from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.runtime.devices import select_device

STEP_COUNT = 120
NO_DISTILLATION = {"distillation_fraction": 0}
# Recipe values, and the paper's own Dice from NIH to MSD.
ROWS = {
    "recon": (NO_DISTILLATION | {"pseudo_weight": 0}, 0.736),
    "pseudo": (NO_DISTILLATION | {"recon_weight": 0}, 0.703),
    "pseudo+recon": (NO_DISTILLATION, 0.747),
    "distill": ({"distillation_fraction": 1}, 0.736),
    "distill+recon": ({"pseudo_weight": 0}, 0.740),
    "distill+pseudo": ({"recon_weight": 0}, 0.763),
    "all": ({}, 0.783),
    "vae": (NO_DISTILLATION, 0.750),
    "boundary": (NO_DISTILLATION, 0.684),
    "hausdorff": (NO_DISTILLATION, 0.698),
    "entropy": (NO_DISTILLATION, None),
}
SHAPE_LOSSES = {
    "boundary": alternative_losses.compute_boundary_loss,
    "hausdorff": alternative_losses.compute_hausdorff_loss,
    "entropy": alternative_losses.compute_entropy_loss,
}


def create_loss_functions(task, row):
    if row != "vae":
        return {**LOSS_FUNCTIONS, "recon": SHAPE_LOSSES.get(row, LOSS_FUNCTIONS["recon"])}
    prior = load_prior(task.get_prior("paper")).to(select_device())
    vae = alternative_losses.train_vae(prior, task.source, task.directory / "vae.safetensors")
    return {
        "pseudo": alternative_losses.compute_hard_pseudo_label_loss,
        "recon": partial(alternative_losses.compute_vae_loss, vae),
    }


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS), help="none only stores the table")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    args = parser.parse_args()
    for seed, row in product(args.seeds, args.rows):
        if not (path := get_result_path(args.out, "abdomen", f"short-{row}", seed)).exists():
            task = Task.create("abdomen", args.data, args.out)
            method, directory = (
                Method(ROWS[row][0], "paper", "paper", step_count=STEP_COUNT),
                task.directory / path.stem,
            )
            trainer = build_trainer(task, method, seed, directory, task.target)
            trainer.loss_functions = create_loss_functions(task, row)
            train_and_predict(trainer, directory)
            write_json(path, {"dice": task.score_predictions(directory / "predictions", task.target)})
    rows = [
        [row, format_mean_dice(read_results(args.out, "abdomen", f"short-{row}")), published]
        for row, (_, published) in ROWS.items()
    ]
    store_table("paper-losses", ["losses", "mean Dice", "in the paper"], rows)


if __name__ == "__main__":
    main()
