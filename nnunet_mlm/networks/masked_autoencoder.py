"""The paper's Masked Label Mask Model (section 3.2.1): a masked autoencoder on one organ's cube."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from nnunet_mlm.config.schema import MLMSize, TransformerSize

_MAX_EMPTY_PATCH_VALUE = 0.1
_MAX_WAVELENGTH = 100


def patchify(cubes: Tensor, patch_size: int) -> Tensor:
    """Reshape `cubes` (B, S, S, S) to (B, (S // patch_size) ** 3, patch_size ** 3)."""
    return rearrange(cubes, "b (x p) (y q) (z r) -> b (x y z) (p q r)", p=patch_size, q=patch_size, r=patch_size)


def unpatchify(patches: Tensor, patch_size: int) -> Tensor:
    """Invert `patchify`."""
    grid_size = round(patches.shape[1] ** (1 / 3))
    return rearrange(
        patches, "b (x y z) (p q r) -> b (x p) (y q) (z r)", x=grid_size, y=grid_size, p=patch_size, q=patch_size
    )


def create_position_embedding(grid_size: int, width: int) -> Tensor:
    """Return fixed sine-cosine embeddings (grid_size ** 3, width), with a third of `width` for each axis."""
    frequencies = _MAX_WAVELENGTH ** -torch.linspace(0, 1, width // 6)
    angles = (torch.cartesian_prod(*[torch.arange(grid_size)] * 3)[..., None] * frequencies).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)


class TransformerBlock(nn.Module):
    """Pre-norm self-attention and an MLP, each with a residual connection."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Transform `tokens` (B, N, width), which attend only to those where `attention_mask` (B, N) is True."""
        query, key, value = rearrange(self.qkv(tokens), "b n (k h d) -> k b h n d", k=3, h=self.head_count)
        mask = None if attention_mask is None else attention_mask[:, None, None]
        attended = scaled_dot_product_attention(query, key, value, mask)
        tokens = tokens + self.merge(rearrange(attended, "b h n d -> b n (h d)"))
        return tokens + self.mlp(tokens)


class Transformer(nn.Module):
    """The encoder or the decoder: position embeddings, transformer blocks and a final normalization."""

    positions: Tensor

    def __init__(self, size: TransformerSize, grid_size: int, added: list[bool]) -> None:
        super().__init__()
        # Per-organ biases, added before each block. Fine-tuning learns an organ here without affecting the others.
        self.offsets = nn.Parameter(torch.zeros(len(added), size.depth, 1, size.width)) if any(added) else None
        class_token = torch.zeros(1, size.width)
        self.register_buffer(
            "positions", torch.cat([class_token, create_position_embedding(grid_size, size.width)]), persistent=False
        )
        self.blocks = nn.ModuleList(TransformerBlock(size.width, size.heads) for _ in range(size.depth))
        self.norm = nn.LayerNorm(size.width)

    def forward(
        self, tokens: Tensor, position_indices: Tensor, organs: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        """Transform `tokens` (B, N, width).

        Args:
            position_indices: Shape (B, N). The class token is 0, and patches count from 1.
            organs: Organ indices, shape (B,).
            attention_mask: Shape (B, N), True for the tokens that can be attended to.
        """
        tokens = tokens + self.positions[position_indices]
        for depth, block in enumerate(self.blocks):
            tokens = block(tokens if self.offsets is None else tokens + self.offsets[organs, depth], attention_mask)
        return self.norm(tokens)


class MaskedAutoencoder(nn.Module):
    """Reconstructs one organ's cube from its visible patches.

    Args:
        size: The cube, patch and transformer sizes.
        added: For each organ, whether it was added by fine-tuning.
        sparse: Whether to skip background patches.
    """

    def __init__(self, size: MLMSize, added: list[bool], *, sparse: bool) -> None:
        super().__init__()
        self.size, self.sparse = size, sparse
        grid_size = size.cube // size.patch
        self.embed = nn.Linear(size.patch**3, size.encoder.width)
        self.class_tokens = nn.Embedding(len(added), size.encoder.width)
        self.encoder = Transformer(size.encoder, grid_size, added)
        self.bridge = nn.Linear(size.encoder.width, size.decoder.width)
        self.mask_token = nn.Parameter(torch.randn(size.decoder.width))
        self.decoder = Transformer(size.decoder, grid_size, added)
        self.paint = nn.Linear(size.decoder.width, size.patch**3)
        # Most of a cube is background, so an all-zero output is a good initialization.
        nn.init.zeros_(self.paint.weight)
        nn.init.zeros_(self.paint.bias)

    @torch.no_grad()
    def load_pretrained_weights(self, pretrained: "MaskedAutoencoder") -> None:
        """Copy the weights of a network with fewer organs. An added organ's class token starts as their mean."""
        self.class_tokens.weight[:] = pretrained.class_tokens.weight.mean(0)
        for name, weight in pretrained.named_parameters():
            self.get_parameter(name)[: len(weight)] = weight

    def forward(self, cubes: Tensor, patch_mask: Tensor, organs: Tensor) -> Tensor:
        """Reconstruct `cubes` from their visible patches.

        Args:
            cubes: Foreground probabilities, shape (B, S, S, S).
            patch_mask: Shape (B, patches), True where a patch is masked.
            organs: Shape (B,), the index of each cube's class token.

        Returns:
            Shape (B, S, S, S). The output layer is linear, so values can lie outside [0, 1].
        """
        patches = patchify(cubes, self.size.patch)
        # An organ fills a tenth to a third of the patches. A sparse model neither encodes nor decodes the others.
        is_active = patches.amax(-1) > _MAX_EMPTY_PATCH_VALUE if self.sparse else torch.ones_like(patch_mask)
        order = is_active.to(torch.uint8).argsort(dim=1, descending=True, stable=True)[:, : int(is_active.sum(1).max())]
        gather_indices = order[..., None].expand(-1, -1, patches.shape[2])
        tokens = torch.cat([self.class_tokens(organs)[:, None], self.embed(patches.gather(1, gather_indices))], 1)
        # Patch counts differ by organ. Masking tokens in attention equals dropping them, and allows batching.
        is_token, visible = (
            pad(flags.gather(1, order), (1, 0), value=True) for flags in (is_active, is_active & ~patch_mask)
        )
        position_indices = pad(order + 1, (1, 0))
        encoded = self.bridge(self.encoder(tokens, position_indices, organs, visible))
        tokens = torch.where(visible[..., None], encoded, self.mask_token)
        decoded = self.decoder(tokens, position_indices, organs, is_token if self.sparse else None)
        predicted = self.paint(decoded[:, 1:]) * is_token[:, 1:, None]
        return unpatchify(predicted.new_zeros(patches.shape).scatter(1, gather_indices, predicted), self.size.patch)
