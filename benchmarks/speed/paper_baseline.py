"""The paper's model and step as one would first write them: dense, in float32, from torch's own layers."""

from copy import deepcopy

import torch
from torch import nn
from torch.nn.functional import interpolate

from nnunet_mlm.adaptation.losses import compute_soft_dice_loss
from nnunet_mlm.config.schema import MLM_SIZES
from nnunet_mlm.networks.masked_autoencoder import create_position_embedding, patchify, unpatchify
from nnunet_mlm.transforms.masking import sample_patch_mask


def _build_transformer(size):
    layer = nn.TransformerEncoderLayer(
        size.width, size.heads, 4 * size.width, 0, "gelu", batch_first=True, norm_first=True
    )
    return nn.TransformerEncoder(layer, size.depth, nn.LayerNorm(size.width), enable_nested_tensor=False)


class DenseMLM(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.patch, side = size.patch, size.cube // size.patch
        self.embed = nn.Linear(size.patch**3, size.encoder.width)
        self.encoder, self.decoder = _build_transformer(size.encoder), _build_transformer(size.decoder)
        self.bridge = nn.Linear(size.encoder.width, size.decoder.width)
        self.mask_token = nn.Parameter(torch.randn(size.decoder.width))
        self.paint = nn.Linear(size.decoder.width, size.patch**3)
        nn.init.zeros_(self.paint.weight)
        self.register_buffer("encoder_positions", create_position_embedding(side, size.encoder.width))
        self.register_buffer("decoder_positions", create_position_embedding(side, size.decoder.width))

    def forward(self, cubes, patch_mask, organs=None):
        with torch.autocast("cpu", enabled=False):
            tokens = self.encoder(
                self.embed(patchify(cubes, self.patch)) + self.encoder_positions, src_key_padding_mask=patch_mask
            )
            tokens = torch.where(patch_mask[..., None], self.mask_token, self.bridge(tokens))
            return unpatchify(self.paint(self.decoder(tokens + self.decoder_positions)), self.patch)


def create_paper_step(student, images, rng):
    """The step as a function. It in-paints one cube a sample, where several organs would need one each."""
    size = MLM_SIZES["paper"]
    teacher, prior = deepcopy(student).eval(), DenseMLM(size).to(images.device).eval()
    optimizer = torch.optim.AdamW(student.parameters(), 7.5e-4)

    def step():
        with torch.autocast("cuda", enabled=images.is_cuda):
            predicted = student(images).softmax(1)[:, 1:]
            with torch.no_grad():
                teacher_probabilities = teacher(images).softmax(1)[:, 1:]
                cubes = interpolate(predicted[:, :1], (size.cube,) * 3, mode="trilinear")[:, 0]
                reconstruction = prior(cubes, sample_patch_mask(cubes, size.patch, 0.75, rng))
                reconstruction = interpolate(reconstruction[:, None], images.shape[2:], mode="trilinear")
        optimizer.zero_grad()
        (
            3.6 * compute_soft_dice_loss(predicted, teacher_probabilities)
            + compute_soft_dice_loss(predicted[:, :1], reconstruction)
        ).backward()
        optimizer.step()

    return step
