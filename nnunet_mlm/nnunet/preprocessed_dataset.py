"""Reads preprocessed cases, each in the orientation that it was stored in."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from batchgenerators.utilities.file_and_folder_operations import load_pickle
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2, nnUNetDatasetNumpy

from nnunet_mlm.data.cases import LabeledCase, UnlabeledCase
from nnunet_mlm.errors import InputError
from nnunet_mlm.geometry.grid import Box, Grid
from nnunet_mlm.geometry.orientation import get_array_axes, get_orientation
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.nnunet.plans import Storage
from nnunet_mlm.nnunet.reorientation import READER_ORIENTATION


class CaseDataset(ABC):
    """Cases after nnU-Net's preprocessing."""

    def __init__(self, names: list[str], storage: Storage) -> None:
        self.names, self.storage = names, storage

    @abstractmethod
    def read_properties(self, name: str) -> dict[str, Any]:
        """Return nnU-Net's properties of the case `name`: geometry, crop and original shape."""

    @abstractmethod
    def read_image(self, name: str) -> Any:
        """Return the image (C, Z, Y, X) of the case `name`, as a sliceable array."""

    def read_orientation(self, name: str) -> str:
        """Return the orientation code, such as LPS, of the array that the reader returned."""
        is_reoriented = self.storage.image_reader_writer.endswith("WithReorient")
        return READER_ORIENTATION if is_reoriented else self._read_file_orientation(name)

    def _read_file_orientation(self, name: str) -> str:
        properties = self.read_properties(name)
        if len((header := properties.get("sitk_stuff", {})).get("direction", ())) == 9:
            return header.get("original_orientation") or get_orientation(header["direction"])
        if "nibabel_stuff" in properties:
            return "".join(nibabel.aff2axcodes(properties["nibabel_stuff"]["original_affine"]))
        raise InputError(
            f"{self.storage.data_identifier}: case {name} records no 3D orientation. Use NIfTI, NRRD or MHA volumes."
        )

    def _get_uncropped_grid(self, name: str) -> tuple[Grid, str, Box]:
        """Return the file's grid along the stored axes, those axes, and the crop, whose center is the origin."""
        properties, axes = (
            self.read_properties(name),
            get_array_axes(self.read_orientation(name), self.storage.transpose_forward),
        )
        spacing = np.array(properties["spacing"])[self.storage.transpose_forward]
        grid = Grid.create_axis_aligned(properties["shape_before_cropping"], spacing, axes)
        box = tuple(slice(*bounds) for bounds in properties["bbox_used_for_cropping"])
        return grid.move_to(-grid.crop(box).center), axes, box

    def get_file_grid(self, name: str, axes: str | None = None) -> Grid:
        """Return the raw file's grid in the coordinates of `load_case`, along `axes` or by default the file's own."""
        grid, stored_axes, _ = self._get_uncropped_grid(name)
        return grid.reorient(stored_axes, axes or get_array_axes(self._read_file_orientation(name)))

    def load_case(self, name: str) -> UnlabeledCase:
        """Return the case `name`."""
        data, (grid, axes, box) = self.read_image(name), self._get_uncropped_grid(name)
        return UnlabeledCase(name, Volume(data, grid.crop(box).move_to(np.zeros(3)).resize(data.shape[1:])), axes)


class PreprocessedDataset(CaseDataset):
    """One directory of nnU-Net's preprocessed cases, in Blosc2 or NumPy format."""

    def __init__(self, dataset_directory: Path, storage: Storage) -> None:
        self.directory = dataset_directory / storage.data_identifier
        super().__init__(sorted(path.stem for path in self.directory.glob("*.pkl")), storage)
        if not self.names:
            raise InputError(f"{self.directory} holds no preprocessed cases. Preprocess or prepare the dataset again.")
        # Not nnU-Net's `infer_dataset_class`, which fails on any other file in the directory.
        is_blosc2 = (self.directory / f"{self.names[0]}.b2nd").is_file()
        self._dataset = (nnUNetDatasetBlosc2 if is_blosc2 else nnUNetDatasetNumpy)(str(self.directory), self.names)

    def read_properties(self, name: str) -> dict[str, Any]:
        """See `CaseDataset.read_properties`."""
        return load_pickle(str(self.directory / f"{name}.pkl"))

    def read_image(self, name: str) -> Any:
        """Return the image of the case `name`, which is read from disk lazily."""
        return self._dataset.load_case(name)[0]

    def read_labels(self, name: str) -> np.ndarray:
        """Return the label map (Z, Y, X) on the image's grid. Only for masks that the user gave for training."""
        return np.maximum(self._dataset.load_case(name)[1][:][0], 0)

    def load_labeled_case(self, name: str, unlabeled: list[int]) -> LabeledCase:
        """Return the case `name` with its mask, which counts the model's labels `unlabeled` as background."""
        image = self.load_case(name).image
        return LabeledCase.from_volumes(image, Volume(self._dataset.load_case(name)[1], image.grid), unlabeled)
