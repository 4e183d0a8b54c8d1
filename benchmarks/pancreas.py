"""`score` and `refine` on six networks' real predictions, with a prior from other patients' masks.

python -m benchmarks.pancreas DATA
"""

import numpy as np

import nnunet_mlm
from benchmarks.inpainting import PANCREAS_DATASET
from benchmarks.tables import store_table
from benchmarks.tasks import create_parser, train_prior_once
from nnunet_mlm.geometry.components import keep_largest_components
from nnunet_mlm.io.discovery import find_masks
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.metrics.overlap import compute_dice
from nnunet_mlm.prior.serialization import read_metadata


def measure_directory(directory, references, prior, output_directory):
    """Return for each case: true Dice, the score, the volume's estimate, and Dice after `refine` and its baseline."""
    median_volume, rows = read_metadata(prior).organs[0].volume, []
    nnunet_mlm.refine(directory, prior=prior, out=output_directory, overwrite=True)
    for row in nnunet_mlm.score(directory, prior=prior):
        readers = [VolumeReader.open(find_masks(path)[row.case]) for path in (directory, output_directory, references)]
        mask, refined, true = (reader.read_labels() > 0 for reader in readers)
        volume = mask.sum() * readers[0].grid.voxel_volume
        volume_estimate = 2 * min(volume, median_volume) / (volume + median_volume)
        corrected = [compute_dice(each, true) for each in (refined, keep_largest_components(mask, 1))]
        rows.append((compute_dice(mask, true), row.score, volume_estimate, *corrected))
    return np.array(rows)


def main():
    args = create_parser(__doc__).parse_args()
    prior = train_prior_once(args.data / PANCREAS_DATASET, args.out / "pancreas" / "default.safetensors")
    root = args.data / "pancreas_predictions"
    results = {
        directory.name: measure_directory(directory, root / "reference", prior, prior.parent / directory.name)
        for directory in sorted(root.glob("*/"))
    }
    references = results.pop("reference")
    results["all"] = np.concatenate(list(results.values()))
    rows = []
    for name, cases in results.items():
        true_dice, *estimates, refined, largest = cases.T
        fits = [(np.corrcoef(true_dice, values)[0, 1], np.abs(true_dice - values).mean()) for values in estimates]
        rows.append([name, true_dice.mean(), *fits[0], *fits[1], refined.mean(), largest.mean()])
    rows.append(["reference", 1.0, *[None] * 4, *references[:, 3:].mean(0)])
    columns = ["network", "Dice", "score: r", "error", "volume: r", "error", "`refine`", "largest component"]
    store_table("pancreas", columns, rows)


if __name__ == "__main__":
    main()
