"""The shape losses that the paper compares itself with. Each replaces eq. 4 beside the pseudo-label loss."""

from itertools import pairwise

import numpy as np
import torch
from safetensors.torch import load_file, save
from scipy.ndimage import distance_transform_edt
from torch import nn

from nnunet_mlm.adaptation.losses import compute_masked_dice_loss, compute_pseudo_label_loss, compute_soft_dice_loss
from nnunet_mlm.data.masks import MaskDataset
from nnunet_mlm.io.files import write_atomically
from nnunet_mlm.networks.channels_last import use_channels_last
from nnunet_mlm.runtime.devices import autocast, one_hot
from nnunet_mlm.runtime.seeding import create_step_rng, seed_torch
from nnunet_mlm.training.optimization import Optimizer, compute_lr_factor

BOUNDARY_WEIGHT = 0.01
LATENT_SIZE, KL_WEIGHT, VAE_LEARNING_RATE = 128, 2e-5, 1e-3


def compute_signed_distances(probabilities):
    """Return each organ's distance to its surface in voxels: negative inside, and 0 if there is no surface."""
    masks = probabilities[:, 1:].flatten(0, 1).detach().cpu().numpy() > 0.5
    distances = [
        distance_transform_edt(~mask) - distance_transform_edt(mask) if mask.any() else np.zeros(mask.shape)
        for mask in masks
    ]
    return probabilities.new_tensor(np.stack(distances)).unflatten(0, (len(probabilities), -1))


def compute_boundary_loss(outputs):
    """Kervadec et al. 2019, on the teacher's boundaries."""
    distances = compute_signed_distances(outputs.teacher_probabilities) * outputs.batch.valid_mask[:, None]
    return BOUNDARY_WEIGHT * outputs.config.pseudo_weight * (outputs.probabilities[:, 1:] * distances).mean()


def compute_hausdorff_loss(outputs):
    """Karimi and Salcudean 2019, by distance transforms, scaled to the magnitude of the Dice loss."""
    student, teacher = outputs.probabilities, outputs.teacher_probabilities
    weights = compute_signed_distances(student).square() + compute_signed_distances(teacher).square()
    loss = ((student - teacher)[:, 1:].square() * outputs.batch.valid_mask[:, None] * weights).mean()
    magnitude = outputs.config.pseudo_weight * (1 + compute_pseudo_label_loss(outputs))
    return loss * (magnitude / loss.clamp(min=1e-6)).detach()


def compute_entropy_loss(outputs):
    probabilities = outputs.probabilities
    return -(probabilities * probabilities.clamp(min=1e-8).log()).sum(1)[outputs.batch.valid_mask].mean()


def compute_hard_pseudo_label_loss(outputs):
    teacher = outputs.teacher_probabilities
    return compute_masked_dice_loss(outputs, one_hot(teacher.argmax(1), teacher.shape[1]))


def compute_vae_loss(vae, outputs):
    """Dice with the frozen VAE's reconstruction, through which the gradient flows."""
    cubes, organ_indices = [], []
    for sample_index, probabilities in enumerate(outputs.probabilities):
        prior_input = outputs.create_prior_input(sample_index, probabilities)
        for index in prior_input.boxes:
            grid = outputs.prior.compute_cube(*prior_input.get_organ(index)[:2], index)
            cubes.append(prior_input.sample(index, grid, probabilities.device))
            organ_indices.append(index)
    if not cubes:
        return outputs.probabilities.new_zeros(())
    inputs = torch.stack(cubes)
    decoded = vae(inputs, organ_indices)[0]
    return -(2 * (inputs * decoded).sum((1, 2, 3)) / (inputs + decoded).sum((1, 2, 3)).clamp(min=1)).mean()


class ShapeVAE(nn.Module):
    """After Yao et al. 2022: one latent vector for one organ's cube."""

    def __init__(self, organ_count, cube_size):
        super().__init__()
        widths = (1, 16, 32, 64, 96)
        encoder, decoder, bottleneck = [], [], (widths[-1], *[cube_size // 16] * 3)
        for fine, coarse in pairwise(widths):
            encoder += [nn.Conv3d(fine, coarse, 4, 2, 1), nn.GroupNorm(4, coarse), nn.ReLU()]
            decoder = [nn.GroupNorm(4, coarse), nn.ReLU(), nn.ConvTranspose3d(coarse, fine, 2, 2), *decoder]
            decoder[:0] = [nn.Conv3d(coarse, coarse, 3, padding=1)] * (fine > 1)
        self.encoder = nn.Sequential(*encoder, nn.Flatten(), nn.Linear(np.prod(bottleneck), 2 * LATENT_SIZE))
        self.organ_embedding = nn.Embedding(organ_count, LATENT_SIZE)
        self.decoder = nn.Sequential(nn.Linear(LATENT_SIZE, np.prod(bottleneck)), nn.Unflatten(1, bottleneck), *decoder)
        use_channels_last(self)

    def forward(self, cubes, organ_indices):
        """Return the reconstruction of `cubes` (B, S, S, S), and the KL divergence from a standard normal."""
        with autocast(cubes.device):
            mean, log_variance = self.encoder(cubes[:, None]).float().chunk(2, 1)
            latent = mean + self.training * torch.randn_like(mean) * (log_variance / 2).exp()
            logits = self.decoder(latent + self.organ_embedding(torch.tensor(organ_indices, device=cubes.device)))
        return logits[:, 0].float().sigmoid(), (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2


def train_vae(prior, dataset, path):
    """Train on the MLM's own cubes for as many steps, unless `path` holds the weights."""
    config = prior.config
    with seed_torch(0):
        vae = ShapeVAE(len(prior.metadata.organs), config.size.cube).to(prior.device)
        if not path.exists():
            examples = prior.create_examples(list(MaskDataset.find(dataset).read().values()))
            optimizer = Optimizer(vae.parameters(), prior.device)
            for step in range(config.steps):
                rng = create_step_rng(0, step)
                batch = [examples[index] for index in rng.integers(len(examples), size=config.batch_size)]
                cubes, valid_mask = prior.augment_examples(batch, rng)
                decoded, divergence = vae(cubes, [organ_index for _, organ_index, _ in batch])
                loss = compute_soft_dice_loss((decoded * valid_mask)[None], cubes[None]) + KL_WEIGHT * divergence
                optimizer.run_step(loss, VAE_LEARNING_RATE * compute_lr_factor(step, config.steps))
            with write_atomically(path) as staging:
                staging.write_bytes(save({name: each.cpu().contiguous() for name, each in vae.state_dict().items()}))
    vae.load_state_dict(load_file(path))
    return vae.eval().requires_grad_(False)
