"""Corrects pseudo-labels with the prior."""

from dataclasses import dataclass

import numpy as np
import torch

from nnunet_mlm.config.schema import AdaptationConfig
from nnunet_mlm.geometry.components import keep_largest_components
from nnunet_mlm.geometry.volume import Volume
from nnunet_mlm.labels.matching import LabelMapping
from nnunet_mlm.prior.base import ShapePrior
from nnunet_mlm.prior.inputs import PriorInput
from nnunet_mlm.quality.plausibility import select_plausible_components
from nnunet_mlm.transforms.masking import FOREGROUND_THRESHOLD


@dataclass(frozen=True)
class PseudoLabelFilter:
    """Corrects a label map's organs with the prior, as `config` specifies."""

    prior: ShapePrior
    label_mapping: LabelMapping
    config: AdaptationConfig

    def filter_labels(self, labels: Volume) -> Volume:
        """Reconstruct each organ, and keep its usual number of connected components.

        Args:
            labels: A uint8 CPU label map of shape (1, X, Y, Z). Labels that the prior lacks are left unchanged.
        """
        reconstructed = self._reconstruct_labels(labels) if self.config.reconstruct_pseudo_labels else labels
        organs, metadata = PriorInput(reconstructed, self.label_mapping), self.prior.metadata
        voxels = labels.data[0].numpy()
        filtered = voxels * np.isin(np.arange(256), list(self.label_mapping.values()), invert=True)[voxels]
        for index in organs.boxes:
            mask, grid, box = organs.get_organ(index)
            if self.config.component_selection == "plausible":
                mask = select_plausible_components(mask, grid, labels.grid, metadata, index)[0]
            else:
                mask = keep_largest_components(mask, metadata.organs[index].component_count)
            filtered[box][mask & (filtered[box] == 0)] = self.label_mapping[index]
        return Volume(torch.from_numpy(filtered)[None], labels.grid)

    def _reconstruct_labels(self, labels: Volume) -> Volume:
        reconstructed = torch.zeros(labels.grid.shape, dtype=torch.uint8, device=self.prior.device)
        max_probability = torch.full_like(reconstructed, FOREGROUND_THRESHOLD, dtype=torch.float32)
        prior_input = PriorInput(labels, self.label_mapping)
        for label, box, probability in self.prior.reconstruct(prior_input, labels.grid, np.random.default_rng(0)):
            reconstructed[box].masked_fill_(probability > max_probability[box], label)
            max_probability[box] = torch.maximum(probability, max_probability[box])
        return Volume(reconstructed[None].cpu(), labels.grid)
