"""Preprocesses raw scans for a single pass that stores nothing."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from nnunet_mlm.io.volumes import accept_rounded_sforms
from nnunet_mlm.nnunet.plans import Storage
from nnunet_mlm.nnunet.preprocessed_dataset import CaseDataset
from nnunet_mlm.nnunet.preprocessing import preprocess_case
from nnunet_mlm.runtime.progress import track_progress
from nnunet_mlm.runtime.threads import prefetch_map

_MAX_THREAD_COUNT = 3  # As many as `nnUNetv2_predict` has preprocessing processes.


class ScanDataset(CaseDataset):
    """The cases of `files` under `plans`, which have one configuration. Only the current case can be read."""

    def __init__(self, files: dict[str, list[Path]], plans: dict[str, Any]) -> None:
        super().__init__(list(files), Storage.from_plans(plans, ""))
        self.files, self.plans = files, plans
        self._current: dict[str, tuple[Any, ...]] = {}

    def iterate_names(self, names: Sequence[str], title: str) -> Iterator[str]:
        """Make each of `names` the current case in turn, while the next ones are preprocessed."""
        (configuration_name,) = self.plans["configurations"]
        cases = prefetch_map(
            lambda name: preprocess_case(self.files[name], self.plans, configuration_name), names, _MAX_THREAD_COUNT
        )
        with accept_rounded_sforms(), closing(cases):
            for name in track_progress(names, title):
                self._current = {name: next(cases)}
                yield name

    def read_properties(self, name: str) -> dict[str, Any]:
        """See `CaseDataset.read_properties`."""
        return self._current[name][2]

    def read_image(self, name: str) -> Any:
        """See `CaseDataset.read_image`."""
        return self._current[name][0]
