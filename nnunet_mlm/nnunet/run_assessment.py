"""Compares a finished adaptation with its source, for the report."""

from dataclasses import dataclass

from nnunet_mlm.adaptation.mean_teacher import MeanTeacherAdaptation
from nnunet_mlm.nnunet.evaluation import measure_dice
from nnunet_mlm.nnunet.preprocessed_dataset import PreprocessedDataset
from nnunet_mlm.quality.assessment import assess_prediction
from nnunet_mlm.quality.summary import QualitySummary
from nnunet_mlm.runtime import distributed


@dataclass(frozen=True)
class DatasetPair:
    """The same scans under the source's normalization, and under the adapted model's."""

    before: PreprocessedDataset
    after: PreprocessedDataset


def assess_cases(method: MeanTeacherAdaptation, datasets: DatasetPair, names: list[str]) -> QualitySummary:
    """Estimate the quality of the source and of the result on the cases `names`, without labels."""
    model, prior, label_mapping = method.model, method.prior, method.label_mapping
    source_network, summary = model.load_source(), QualitySummary(model.organs, set(label_mapping.values()))
    for name in distributed.iterate_shard(names, "Assessing"):
        source_image, image = (
            each.load_case(name).load_image(model.axes) for each in (datasets.before, datasets.after)
        )
        before = after = assess_prediction(model, source_network, prior, label_mapping, source_image, image)
        if not method.is_source_kept:
            after = assess_prediction(model, model.network, prior, label_mapping, image, image)
        summary.add_case(name, image, before, after, datasets.after.get_file_grid(name))
    return QualitySummary.merge(distributed.gather_objects(summary))


def measure_source_domain(method: MeanTeacherAdaptation, datasets: DatasetPair) -> tuple[float, float]:
    """Return the mean Dice of the source and of the result on the labeled cases of `datasets.before`."""
    model, names = method.model, datasets.before.names
    organs = {name: label for name, label in model.organs.items() if label not in method.labeled_data.new_labels}
    before = measure_dice(model, model.load_source(), datasets.before, names, organs)
    if method.is_source_kept:
        return before, before
    return before, measure_dice(model, model.network, datasets.after, names, organs)
