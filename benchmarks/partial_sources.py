"""The abdomen task, with a source model and a prior that never saw one of the organs."""

import shutil
from dataclasses import replace

from filelock import FileLock

from benchmarks.methods import LABELED_ONLY, MILD_AUGMENTATION, Method
from benchmarks.runs import build_trainer
from benchmarks.tasks import link_cases, list_cases, read_labels, train_prior_once
from nnunet_mlm.data.masks import remap_labels
from nnunet_mlm.io.files import read_json, write_atomically, write_json
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.nnunet.base_trainer import run_or_resume
from nnunet_mlm.nnunet.reorientation import READER
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.runtime.seeding import seed_torch

PRIOR_STEP_COUNT = 700
SOURCE_TRAINING = Method(
    LABELED_ONLY | {"source_augmentation": MILD_AUGMENTATION, "learning_rate": 4e-3}, step_count=900
)


def copy_with_organs(dataset, cases, organs, directory):
    """Copy some cases, with all other organs as background, unless `directory` exists."""
    if not directory.exists():
        with write_atomically(directory) as staging:
            link_cases(dataset, cases, staging)
            values = {name: value for value, name in enumerate(organs, 1)}
            description = read_json(staging / "dataset.json") | {"labels": {"background": 0} | values}
            write_json(staging / "dataset.json", description)
            value_mapping = {read_labels(dataset).organs[name]: value for name, value in values.items()}
            for path in list((staging / "labelsTr").iterdir()):
                reader = VolumeReader.open(path)
                reader.write_with_header(remap_labels(reader.read_labels(), value_mapping), path)
    return directory


def create_task_without_organ(task, organ):
    """Train a prior, and a source from random weights, on the task's source cases with `organ` as background."""
    directory = task.directory / f"without-{organ}"
    other_organs = [name for name in read_labels(task.source).organs if name != organ]
    with FileLock(directory / "creating.lock"):
        dataset = copy_with_organs(task.source, list_cases(task.source), other_organs, directory / "data")
        partial_task = replace(task, directory=directory, source=dataset, model=directory / "model", fold="all")
        train_prior_once(dataset, directory / "default.safetensors", steps=PRIOR_STEP_COUNT)
        if not partial_task.model.exists():
            source = SourceModel.load(task.model)
            plans = source.plans | {"image_reader_writer": READER}
            source = replace(source, plans=plans, dataset_json=read_json(dataset / "dataset.json"))
            with seed_torch(0):
                replace(source, weights=source.build_network(plans).state_dict()).copy_to(directory / "untrained")
            untrained_task = replace(partial_task, model=directory / "untrained")
            trainer = build_trainer(untrained_task, SOURCE_TRAINING, 0, directory / "source", dataset, dataset)
            run_or_resume(trainer)
            with write_atomically(partial_task.model) as staging:
                shutil.copytree(trainer.fold_directory.parent, staging)
    return partial_task
