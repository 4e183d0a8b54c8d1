"""A stock-planned 13-organ `3d_fullres` source with mirroring, adapted to MRI. It needs a GPU, and resumes by part.

python -m benchmarks.full_size DATA [--parts source abdomen] [--epochs 12]
"""

import logging
import time
from functools import partial

import numpy as np
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api
from nnunetv2.run.run_training import get_trainer_from_args
from scipy.ndimage import zoom

import nnunet_mlm
from benchmarks.speed.commands import compare_prediction_commands
from benchmarks.speed.large_inputs import (
    CONFIGURATION,
    SIZE,
    copy_geometry,
    create_standard_source,
    paint_labels,
    read_enlarged,
    write_image,
)
from benchmarks.speed.measurement import COLUMNS, Cost, Row, measure_function, run_in_subprocess, time_call
from benchmarks.tables import store_table
from benchmarks.tasks import create_parser, link_cases, list_cases, read_labels, train_prior_once
from nnunet_mlm.config.loading import load_recipe
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.io.files import read_json, write_atomically, write_json
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.metrics.segmentation import compute_organ_means, score_directory
from nnunet_mlm.nnunet.baseline import predict_stock
from nnunet_mlm.nnunet.checkpoints import read_checkpoint
from nnunet_mlm.nnunet.paths import RAW, RESULTS, use_workspace
from nnunet_mlm.postprocessing.pseudo_label_filter import PseudoLabelFilter
from nnunet_mlm.prior.serialization import load_prior
from nnunet_mlm.runtime.devices import select_device
from nnunet_mlm.runtime.threads import prefetch_map

DATASET_NAME = "Dataset601_AbdomenOrgans"
HELD_OUT_COUNT = 6
MAX_GPU_BYTES = 11 * 2**30
CONTRAST_GAMMA = 2.5
SIZE_TEXT = " x ".join(map(str, SIZE))


def create_dataset(data, directory):
    """Pair the CT scans with their 13-organ masks, whose grid is twice as fine in plane."""
    scans, masks = (next(data.glob(f"{RAW}/Dataset{number}_*")) for number in (501, 511))
    with write_atomically(directory) as staging:
        write_json(staging / "dataset.json", read_json(masks / "dataset.json") | {"channel_names": {"0": "CT"}})
        for case in list_cases(scans):
            image = sitk.ReadImage(scans / "imagesTr" / f"{case}_0000.nii.gz")
            labels = sitk.GetArrayFromImage(sitk.ReadImage(masks / "labelsTr" / f"{case}.nii.gz"))
            write_image(image, staging / "imagesTr" / f"{case}_0000.nii.gz")
            write_image(
                copy_geometry(image, zoom(labels, (1, 0.5, 0.5), order=0)), staging / "labelsTr" / f"{case}.nii.gz"
            )


def train_source(directory, epoch_count):
    """Train with stock's trainer, compiled and with its data loader. Return its median seconds for a step."""
    with use_workspace(directory):
        plan_and_preprocess_api.extract_fingerprints([601], verbose=False)
        plan_and_preprocess_api.plan_experiments([601])
        plan_and_preprocess_api.preprocess([601], "nnUNetPlans", [CONFIGURATION], [8])
        torch.backends.cudnn.benchmark = True  # As `nnUNetv2_train` does.
        trainer = get_trainer_from_args("601", CONFIGURATION, "all", device=select_device())
        trainer.num_epochs, trainer.num_val_iterations_per_epoch = epoch_count, 1
        end_times, train_step = [], trainer.train_step

        def run_timed_step(batch):
            result = train_step(batch)
            end_times.append(time.perf_counter())
            return result

        trainer.train_step = run_timed_step
        trainer.run_training()
    return float(np.median([np.diff(epoch).mean() for epoch in np.reshape(end_times, (epoch_count, -1))]))


def time_adaptation(**options):
    """Return the seconds of `adapt`, in a GPU's first `MAX_GPU_BYTES`."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(min(1, MAX_GPU_BYTES / torch.cuda.mem_get_info()[1]))
    logging.basicConfig(level="INFO", format="%(asctime)s %(message)s")
    return time_call(partial(nnunet_mlm.adapt, **options))


class Job:
    """Each `run_` method returns its rows of the speed table, and its columns of the Dice table."""

    def __init__(self, data, directory, epoch_count):
        self.data, self.directory, self.epoch_count = data, directory, epoch_count
        if not (directory / "all").exists():
            create_dataset(data, directory / "all")
        cases = list_cases(directory / "all")
        self.training = link_cases(directory / "all", cases[HELD_OUT_COUNT:], directory / RAW / DATASET_NAME)
        self.held_out = link_cases(directory / "all", cases[:HELD_OUT_COUNT], directory / "held-out")
        self.model = directory / RESULTS / DATASET_NAME / f"nnUNetTrainer__nnUNetPlans__{CONFIGURATION}"
        self.mri = next(data.glob(f"{RAW}/Dataset502_*"))

    def get_prior(self):
        return train_prior_once(self.training, self.directory / "prior.safetensors")

    def score(self, predictions, dataset):
        labels = read_labels(self.training)
        return compute_organ_means(score_directory(predictions, labels, dataset / "labelsTr", read_labels(dataset)))

    def score_stock(self, name, images, dataset):
        run_in_subprocess(predict_stock, self.model, images, self.directory / name)
        return self.score(self.directory / name, dataset)

    def adapt(self, name, images, **options):
        options = {"source": self.model, "images": images, "out": self.directory / name} | options
        return options["out"], measure_function(partial(time_adaptation, **options))

    def run_source(self):
        cost = measure_function(train_source, self.directory, self.epoch_count)
        write_json(self.directory / "stock-step.json", cost)
        return [], {"CT: stock": self.score_stock("stock-ct", self.held_out / "imagesTr", self.held_out)}

    def run_abdomen(self):
        out, cost = self.adapt("abdomen", self.mri / "imagesTr", prior=self.get_prior())
        history = read_checkpoint(out / "model/fold_all/checkpoint_final.pth")["mlm"]["history"]
        # Most epochs label no scans.
        step_cost = Cost(np.median([epoch["seconds"] for epoch in history]) / history[0]["step"], cost.gib)
        stock_cost = Cost(*read_json(self.directory / "stock-step.json"))
        rows = [
            Row("`adapt` to 12 MRI scans, with a trained prior", "", None, cost),
            Row("a step, augmentation included", "stock's, compiled, with its data loader", stock_cost, step_cost),
        ]
        stock = self.score_stock("stock-mri", self.mri / "imagesTr", self.mri)
        return rows, {"MRI: stock": stock, "MRI: adapted": self.score(out / "predictions", self.mri)}

    def run_contrast(self):
        """The held-out scans, as intensities from 0 to 1 under a gamma curve."""
        images = self.directory / "contrast-images"
        for path in (self.held_out / "imagesTr").iterdir():
            image = sitk.RescaleIntensity(sitk.ReadImage(path, sitk.sitkFloat32), 0, 1)
            write_image(sitk.Pow(image, CONTRAST_GAMMA) * 1000 + 1, images / path.name)
        out, _ = self.adapt("contrast", images, prior=self.get_prior())
        stock = self.score_stock("stock-contrast", images, self.held_out)
        return [], {"changed CT: stock": stock, "changed CT: adapted": self.score(out / "predictions", self.held_out)}

    def run_masks(self):
        """True masks, which the pseudo-label filter and `refine` should leave as they are."""
        prior, masks = load_prior(self.get_prior()), self.held_out / "labelsTr"
        mapping = prior.metadata.match_labels(read_labels(self.held_out).organs)
        label_filter = PseudoLabelFilter(prior, mapping, load_recipe().adaptation)
        (filtered := self.directory / "filtered").mkdir(exist_ok=True)
        for reader in map(VolumeReader.open, masks.iterdir()):
            labels = Volume(torch.from_numpy(reader.read_labels().astype(np.uint8))[None], reader.grid)
            reader.write_with_header(label_filter.filter_labels(labels).data[0].numpy(), filtered / reader.path.name)
        nnunet_mlm.refine(masks, prior=self.get_prior(), out=(refined := self.directory / "refined"), overwrite=True)
        return [], {f"true masks: {path.name}": self.score(path, self.held_out) for path in (filtered, refined)}

    def run_prediction(self):
        images = self.directory / "enlarged"
        for path in (self.held_out / "imagesTr").iterdir():
            write_image(read_enlarged(path, sitk.sitkLinear), images / path.name)
        title = f"{HELD_OUT_COUNT} scans of {SIZE_TEXT}"
        return [compare_prediction_commands(title, self.model, images, self.directory / "prediction")], {}

    def run_large(self):
        """The trained source would resample large scans to its own coarse spacing, so a stub takes its place."""
        images, organs = self.directory / "painted", read_labels(self.training).organs

        def write_scan(path):
            write_image(scan := paint_labels(read_enlarged(path), len(organs)), images / path.name)
            return scan.GetSpacing()

        spacings = list(prefetch_map(write_scan, (self.directory / "all" / "labelsTr").iterdir(), 8))
        stub = create_standard_source(self.model, np.median(spacings, 0).tolist(), organs=organs, stub=False)
        stub.copy_to(self.directory / "stub")
        _, cost = self.adapt("large", images, masks=self.training, source=self.directory / "stub")
        return [Row(f"`adapt`, {len(spacings)} scans of {SIZE_TEXT}, from masks to the report", "", None, cost)], {}


PARTS = {
    "source": Job.run_source,
    "abdomen": Job.run_abdomen,
    "prediction": Job.run_prediction,
    "large": Job.run_large,
    "contrast": Job.run_contrast,
    "masks": Job.run_masks,
}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="none only stores the tables")
    parser.add_argument("--epochs", type=int, default=12, help="of the source")
    args = parser.parse_args()
    directory = args.out.resolve() / "full-size"
    for part in args.parts:
        if not (path := directory / f"{part}.json").exists():
            rows, dice = PARTS[part](Job(args.data.resolve(), directory, args.epochs))
            write_json(path, {"rows": [row.format_cells() for row in rows], "dice": dice})
    results = [read_json(path) for part in PARTS if (path := directory / f"{part}.json").exists()]
    if rows := [row for result in results for row in result["rows"]]:
        store_table("speed-full-size", COLUMNS, rows)
    if dice := {column: means for result in results for column, means in result["dice"].items()}:
        rows = [
            [organ, *(means.get(organ) for means in dice.values())] for organ in read_labels(directory / "all").organs
        ]
        store_table("full-size", ["organ", *dice], rows)


if __name__ == "__main__":
    main()
