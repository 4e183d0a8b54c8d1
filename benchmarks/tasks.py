"""The benchmark's tasks, from a directory with `nnUNet_raw` and the fixed sources in `nnUNet_results`."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from nnunetv2.utilities.crossval_split import generate_crossval_split

import nnunet_mlm
from nnunet_mlm.io.discovery import find_masks, list_volume_files
from nnunet_mlm.io.files import read_json, write_atomically, write_json
from nnunet_mlm.io.volumes import find_most_common_orientation
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.metrics.segmentation import score_directory
from nnunet_mlm.nnunet.baseline import preprocess_small_configuration, train_small_model
from nnunet_mlm.nnunet.paths import RAW, use_workspace
from nnunet_mlm.nnunet.source_model import SourceModel
from nnunet_mlm.nnunet.source_orientation import find_recorded_orientation
from nnunet_mlm.runtime.allocator import reuse_freed_memory

DATASETS = {
    "abdomen": (501, 502),
    "reversed": (502, 501),
    "prostate": (503, 504),
    "infarct": (506, 507),
    "no-shift": (505, 505),
}
_NO_SHIFT_EPOCH_COUNT = 15


@dataclass(frozen=True)
class Task:
    name: str
    directory: Path
    model: Path
    fold: int | str
    source: Path
    """The cases that the source model was trained on. Priors and replay see no others."""
    held_out: Path
    """The source domain's other cases."""
    target: Path

    @classmethod
    def create(cls, name, data_directory, output_directory):
        """Link the task's cases into `output_directory`, and train its source model if there is no fixed one."""
        directory, data_directory = (output_directory / name).resolve(), data_directory.resolve()
        source, target = (next(data_directory.glob(f"nnUNet_raw/Dataset{number}_*")) for number in DATASETS[name])
        cases = list_cases(source)
        if source == target:
            # Consecutive cases are one person's left and right, so the halves are not interleaved.
            split = {"train": cases[: len(cases) // 2], "val": cases[len(cases) // 2 :]}
        else:
            split = generate_crossval_split(cases)[0]
        with FileLock(directory / "creating.lock"):
            training = link_cases(source, split["train"], directory / RAW / source.name)
            held_out = link_cases(source, split["val"], directory / "held-out")
            if source != target:
                model = next(data_directory.glob(f"nnUNet_results/{source.name}/*"))
                return cls(name, directory, model, 0, training, held_out, target)
            pattern = f"nnUNet_results/{source.name}/*/fold_all/checkpoint_final.pth"
            if not any(directory.glob(pattern)):
                with use_workspace(directory):
                    preprocess_small_configuration(DATASETS[name][0])
                    train_small_model(DATASETS[name][0], epochs=_NO_SHIFT_EPOCH_COUNT)
        return cls(name, directory, next(directory.glob(pattern)).parents[1], "all", training, held_out, held_out)

    @property
    def source_orientation(self):
        recorded = find_recorded_orientation(SourceModel.load(self.model))
        return recorded or find_most_common_orientation(list_volume_files(self.source / "imagesTr"))

    def get_prior(self, recipe="default"):
        """Return the file of the prior that `recipe` trains on the source's masks."""
        return train_prior_once(self.source, self.directory / f"{recipe}.safetensors", recipe=recipe)

    def score_predictions(self, predictions, dataset):
        """Return Dice by case and organ against the masks of `dataset`."""
        return score_directory(predictions, read_labels(self.model), dataset / "labelsTr", read_labels(dataset))


def train_prior_once(dataset, path, **options):
    """Train a prior unless `path` exists, and return `path`. Concurrent callers wait."""
    with FileLock(path.with_suffix(".lock")):
        return path if path.exists() else nnunet_mlm.train_prior(dataset, path, **options)


def create_parser(description):
    """Start a benchmark's command line. Like the commands, it sets the allocator."""
    reuse_freed_memory()
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="holds nnUNet_raw, and the source models in nnUNet_results")
    parser.add_argument("--out", type=Path, default=Path("benchmark-runs"))
    return parser


def list_cases(dataset):
    return sorted(find_masks(dataset / "labelsTr"))


def link_cases(dataset, cases, directory):
    """Create a dataset of links to some cases of another, unless `directory` exists."""
    if not directory.exists():
        with write_atomically(directory) as staging:
            write_json(staging / "dataset.json", read_json(dataset / "dataset.json") | {"numTraining": len(cases)})
            for subdirectory, pattern in (("imagesTr", "{}_0000.*"), ("labelsTr", "{}.*")):
                (staging / subdirectory).mkdir()
                for case in cases:
                    for path in (dataset / subdirectory).glob(pattern.format(case)):
                        (staging / subdirectory / path.name).symlink_to(path)
    return directory


def read_labels(directory):
    return LabelSet.read(directory / "dataset.json")
