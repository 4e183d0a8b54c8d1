"""Label names in a mask's header: TotalSegmentator's NIfTI extension and 3D Slicer's `.seg.nrrd` keys."""

import re
from collections.abc import Collection
from xml.etree import ElementTree

import nibabel

from nnunet_mlm.errors import InputError, format_list
from nnunet_mlm.io.volumes import VolumeReader
from nnunet_mlm.labels.label_set import LabelSet
from nnunet_mlm.labels.matching import get_name_words

# 3D Slicer's default name says nothing about the organ.
_DEFAULT_NAME = re.compile(r"Segment_\d+")
_PARSE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    ElementTree.ParseError,
    nibabel.filebasedimages.ImageFileError,
    nibabel.spatialimages.HeaderDataError,
)


def read_header_labels(reader: VolumeReader) -> LabelSet | None:
    """Return the label names in the header, or None if it has none."""
    try:
        pairs = _read_nifti_pairs(reader) if reader.is_nifti else _read_slicer_pairs(reader)
    except _PARSE_ERRORS as error:
        raise InputError(
            f"{reader.path}: the label table in its header cannot be read ({error}). Export the file again."
        ) from None
    named_pairs = [(name, value) for name, value in pairs if name and not _DEFAULT_NAME.fullmatch(name)]
    labels = LabelSet.from_pairs(named_pairs, f"the header of {reader.path}")
    return labels if labels.organs else None


def _read_nifti_pairs(reader: VolumeReader) -> list[tuple[str, int]]:
    extensions = getattr(nibabel.load(reader.path).header, "extensions", [])
    return [
        ((label.text or "").strip(), int(label.attrib["Key"]))
        for extension in extensions
        if b"<CaretExtension" in extension.content
        for label in ElementTree.fromstring(extension.content.strip(b"\0 \r\n\t")).iterfind(".//LabelTable/Label")
    ]


def _read_slicer_pairs(reader: VolumeReader) -> list[tuple[str, int]]:
    fields = {key: reader.itk_reader.GetMetaData(key) for key in reader.itk_reader.GetMetaDataKeys()}
    segments = [match[1] for key in fields if (match := re.fullmatch(r"(Segment\d+)_LabelValue", key))]
    return [(fields.get(f"{segment}_Name", "").strip(), int(fields[f"{segment}_LabelValue"])) for segment in segments]


def check_header_labels(reader: VolumeReader, labels: LabelSet, values: Collection[int]) -> None:
    """Refuse a mask whose header and `labels`, from a `dataset.json`, name one of its `values` differently.

    Either can be stale: tools that renumber a mask often keep its header.
    """
    if labels.skip_header or (header_labels := read_header_labels(reader)) is None:
        return
    header_names, dataset_names = header_labels.organs_by_value, labels.organs_by_value
    conflicts = []
    for value in sorted(header_names.keys() & dataset_names.keys() & set(values)):
        regions = [name for name, region in labels.regions.items() if value in region]
        if not any(_are_compatible(header_names[value], name) for name in regions):
            conflicts.append(f"{value} ({header_names[value]} or {dataset_names[value]})")
    if conflicts:
        raise InputError(
            f"The header of {reader.path} and {labels.source} name values differently: {format_list(conflicts)}. "
            'Correct or remove the dataset.json, or add "header_labels": "skip" to it if it is right.'
        )


def _are_compatible(first: str, second: str) -> bool:
    """Return True if one name only adds words or punctuation, as `kidney_left` does to `kidney`."""
    first_words, second_words = get_name_words(first), get_name_words(second)
    letters = {re.sub(r"[\W_]", "", name.casefold()) for name in (first, second)}
    return first_words <= second_words or second_words <= first_words or len(letters) == 1
