"""How long each MLM trains until it in-paints unseen pancreas masks equally well."""

from itertools import count
from typing import NamedTuple

from benchmarks.inpainting import PANCREAS_DATASET, compute_inpainting_dice, sample_cubes
from benchmarks.speed.measurement import Cost, Row, run_in_subprocess, time_call
from benchmarks.speed.paper_baseline import DenseMLM
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.prior.metadata import compute_metadata
from nnunet_mlm.prior.serialization import build_prior
from nnunet_mlm.runtime.devices import select_device
from nnunet_mlm.runtime.seeding import create_step_rng, seed_torch
from nnunet_mlm.training.optimization import Optimizer

TARGET_DICE = 0.68
_WARMUP_STEP_COUNT = 30
_BASELINE_TIME_FACTOR = 10  # A baseline stops at this many times our time.


class Progress(NamedTuple):
    seconds: float
    steps: int
    dice: float


def _train_prior(dataset, recipe, is_baseline, limit):
    """At the recipe's peak rate throughout, since no run's length is known beforehand. Scoring is not timed."""
    files = MaskDataset.find(dataset)
    masks = list(files.read().values())
    training_masks = [mask for index, mask in enumerate(masks) if index % 4]
    metadata = compute_metadata(files.labels, masks, load_recipe(recipe), "", "")
    with seed_torch(0):
        prior = build_prior(metadata)
        if is_baseline:
            prior.network = DenseMLM(metadata.config.size)
    examples, cubes = prior.to(select_device()).create_examples(training_masks), sample_cubes(prior, masks[::4])
    optimizer = Optimizer(prior.parameters(), prior.device, betas=(0.9, 0.95), weight_decay=0.05)

    def run_step(index):
        rng = create_step_rng(0, index)
        loss = prior(
            [examples[example_index] for example_index in rng.integers(len(examples), size=metadata.config.batch_size)],
            rng,
        )
        optimizer.run_step(loss, metadata.config.learning_rate * min(1, (index + 1) / _WARMUP_STEP_COUNT))

    elapsed_seconds = 0
    for index in count():
        elapsed_seconds += time_call(lambda index=index: run_step(index))
        if elapsed_seconds > limit or index % 25 == 24:
            dice = compute_inpainting_dice(prior, cubes, draw_count=1)
            if elapsed_seconds > limit or dice >= TARGET_DICE:
                return Progress(elapsed_seconds, index + 1, dice)


def measure_time_to_dice(task, data, directory):
    dataset = data / PANCREAS_DATASET
    ours, gib = run_in_subprocess(_train_prior, dataset, "paper", False, 600)
    dense, dense_gib = run_in_subprocess(
        _train_prior, dataset, "paper-full", True, _BASELINE_TIME_FACTOR * ours.seconds
    )
    remark = f"it had {dense.dice:.2f} after {dense.steps} steps, and ours {ours.dice:.2f} after {ours.steps}"
    costs = Cost(dense.seconds, dense_gib), Cost(ours.seconds, gib)
    yield Row(f"training the MLM to Dice {TARGET_DICE}", "the paper's dense MLM", *costs, remark)


def measure_prior_step(task, data, directory):
    """What is left of the gain once the size is equal."""
    runs = (
        run_in_subprocess(_train_prior, data / PANCREAS_DATASET, "paper", is_baseline, 5)
        for is_baseline in (True, False)
    )
    costs = (Cost(progress.seconds / progress.steps, gib) for progress, gib in runs)
    yield Row("a step of the MLM", "a dense MLM of our size", *costs)
