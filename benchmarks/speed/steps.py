"""An adaptation step, with its part of the labeling and scoring, beside stock's step and the paper's."""

import shutil
import time
from dataclasses import replace

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from benchmarks.methods import METHODS
from benchmarks.runs import build_trainer
from benchmarks.speed.large_inputs import create_standard_source, paint_labels, read_enlarged, write_image
from benchmarks.speed.measurement import Cost, Row, measure_command, measure_function, run_in_subprocess, time_call
from benchmarks.speed.paper_baseline import create_paper_step
from nnunet_mlm.adaptation.model_selection import MAX_SCORED_CASES, score_network
from nnunet_mlm.adaptation.pseudo_labels import KEPT_VIEW_COUNT, VIEW_TRIAL_CASE_COUNT
from nnunet_mlm.adaptation.schedule import resolve_step_count
from nnunet_mlm.config.schema import View
from nnunet_mlm.metrics.segmentation import compute_overall_mean
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.paths import PREPROCESSED, get_root_directory, use_workspace
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.runtime.allocator import reuse_freed_memory
from nnunet_mlm.runtime.devices import select_device

STOCK_STEP_COUNT = 250_000
LARGE_CASE_COUNT = 30
REPEAT_COUNT = 9


def _time_step(run_step, *, is_large):
    """A large step takes a CPU a minute, and hardly less the second time."""
    is_slow = is_large and not torch.cuda.is_available()
    return time_call(run_step, 1 if is_slow else REPEAT_COUNT, warm_up=not is_slow)


def _create_images(source):
    shape = (source.configuration["batch_size"], source.channel_count, *source.configuration["patch_size"])
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(select_device())


def _time_stock_step(source, directory, is_large, uses_our_allocator):
    """On a ready batch: stock's augmentation is left out, while ours counts."""
    if uses_our_allocator:
        reuse_freed_memory()
    with use_workspace(directory):
        data = get_root_directory(PREPROCESSED) / source.plans["dataset_name"] / source.configuration["data_identifier"]
        data.mkdir(parents=True, exist_ok=True)
        (data / "none.b2nd").touch()
        plans = source.plans | {"continue_training": False}
        trainer = nnUNetTrainer(plans, source.configuration_name, "all", source.dataset_json, select_device())
        trainer.initialize()
    torch.backends.cudnn.benchmark = True  # As `nnUNetv2_train` does.
    images = _create_images(source)
    labels = images.abs().clamp(max=len(source.organs)).floor()
    # Deep supervision has one target for each resolution but the lowest.
    scales = 1 / np.cumprod(trainer.configuration_manager.pool_op_kernel_sizes, 0)[:-1]
    targets = [torch.nn.functional.interpolate(labels, scale_factor=scale) for scale in scales.tolist()]
    return _time_step(lambda: trainer.train_step({"data": images, "target": targets}), is_large=is_large)


def _time_paper_step(source, is_large):
    network, images = source.load_network().to(select_device()), _create_images(source)
    return _time_step(create_paper_step(network, images, np.random.default_rng(0)), is_large=is_large)


def _build_rows(size, source, directory, step_cost, run_cost, remarks):
    is_large = size == "large"
    stock_cost = measure_function(_time_stock_step, source, directory, is_large, False)
    yield Row(f"a step, labeling included, {size}", "a stock step", stock_cost, step_cost, remarks[0])
    if not torch.cuda.is_available():
        tuned_cost = measure_function(_time_stock_step, source, directory, is_large, True)
        yield Row("the same", "a stock step with our allocator", tuned_cost, step_cost)
    yield Row("the same", "the paper's step", measure_function(_time_paper_step, source, is_large), step_cost)
    stock_run_cost = Cost(stock_cost.seconds * STOCK_STEP_COUNT)
    yield Row(f"a whole adaptation, {size}", "250,000 stock steps", stock_run_cost, run_cost, remarks[1])


def measure_small_adaptation(task, data, directory):
    """The abdomen task, as a user runs it."""
    inputs = ("--source", task.model, "--images", task.target / "imagesTr", "--prior", task.get_prior())
    run_cost = measure_command("nnunet-mlm", "adapt", *inputs, "--out", directory / "run")
    history = read_checkpoint(directory / "run/model/fold_all/checkpoint_final.pth")["mlm"]["history"]
    step_cost = Cost(sum(epoch["seconds"] for epoch in history) / history[-1]["step"], run_cost.gib)
    dice = compute_overall_mean(task.score_predictions(directory / "run/predictions", task.target))
    remarks = "", f"`nnunet-mlm adapt`, 12 scans; Dice {dice:.3f}"
    yield from _build_rows("small", SourceModel.load(task.model), directory, step_cost, run_cost, remarks)


def _time_large_parts(task, directory):
    """Return the seconds of a plain step, of a step with labeling, and of a run, summed from each part's timing."""
    reuse_freed_memory()
    start_time = time.perf_counter()
    trainer = build_trainer(task, METHODS["default"], 0, directory / "run", directory)
    preparation_seconds = time.perf_counter() - start_time
    trainer.initialize()
    method, model, (case,) = trainer.training, trainer.model, trainer.cases
    config, shape = method.config, case.get_grid(model.axes).shape
    stock_tiles, fast_tiles = (
        np.prod([*map(len, model.predictor.compute_tile_starts(shape, low_overlap=flag))]) for flag in (False, True)
    )
    # The stub skips the network while it labels, so the network's time is added for each tile.
    with torch.no_grad():
        tile = _create_images(trainer.source)[:1]
        tile_seconds = time_call(lambda: method.student.train()(tile), 2, warm_up=True)
    method.teacher.mirrors.fill_(False)
    is_gpu = model.device.type == "cuda"
    score_seconds = time_call(lambda: score_network(model, method.teacher, method.scorer, [case], {}), warm_up=is_gpu)
    pass_seconds = score_seconds + fast_tiles * tile_seconds

    def time_labeling(views):
        def label_case():
            method.set_pseudo_labels(
                {0: method.labeler.label_case(method.teacher, case, views, is_first_round=True)[0]}
            )

        return time_call(label_case, warm_up=is_gpu) + (1 + len(views)) * fast_tiles * tile_seconds

    labeling_seconds = time_labeling([])
    view_seconds = time_labeling([View(high=1)]) - labeling_seconds
    step_seconds = _time_step(lambda: method.run_step(1), is_large=True)

    step_count = resolve_step_count(config.model_copy(update={"steps": None}), LARGE_CASE_COUNT, model.device.type)
    dropped_count = (len(config.first_views) - KEPT_VIEW_COUNT) * (1 - VIEW_TRIAL_CASE_COUNT / LARGE_CASE_COUNT)
    view_count = len(config.first_views) - dropped_count + (config.rounds - 1) * len(config.later_views)
    overhead = LARGE_CASE_COUNT * (config.rounds * labeling_seconds + view_count * view_seconds)
    overhead += (
        min(LARGE_CASE_COUNT, MAX_SCORED_CASES) * 3 * pass_seconds
    )  # The source with one flip, and the last teacher.
    # The report predicts a case three times, once flipped.
    case_seconds = preparation_seconds + pass_seconds * (stock_tiles / fast_tiles + 3)
    training_seconds = step_count * step_seconds + overhead
    return step_seconds, training_seconds / step_count, training_seconds + LARGE_CASE_COUNT * case_seconds


def measure_large_adaptation(task, data, directory):
    shutil.copy(task.get_prior(), directory)
    scan = paint_labels(read_enlarged(min((task.held_out / "labelsTr").iterdir())), 4)
    write_image(scan, directory / "imagesTr" / "large.nii")
    create_standard_source(task.model, scan.GetSpacing(), stub=True).copy_to(directory / "source")
    large_task = replace(task, directory=directory, model=directory / "source")
    (step_seconds, total_step_seconds, run_seconds), gib = run_in_subprocess(_time_large_parts, large_task, directory)
    remarks = f"{step_seconds:.3g} s without labeling", f"{LARGE_CASE_COUNT} scans, summed from its parts"
    source = create_standard_source(task.model, scan.GetSpacing())
    yield from _build_rows("large", source, directory, Cost(total_step_seconds, gib), Cost(run_seconds), remarks)
