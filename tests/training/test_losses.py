"""The supervised segmentation loss."""

import torch

from nnunet_mlm.training.losses import compute_dice_ce_loss


def test_chunking_changes_neither_the_loss_nor_its_gradient(monkeypatch):
    generator, results = torch.Generator().manual_seed(0), []
    labels = torch.randint(3, (2, 7, 4, 4), generator=generator)
    logits = torch.randn(2, 3, 7, 4, 4, generator=generator, requires_grad=True)
    for element_count in (10**6, 100):
        monkeypatch.setattr("nnunet_mlm.training.losses.MAX_CHUNK_ELEMENTS", element_count)
        loss = compute_dice_ce_loss(logits, labels, labels != 1)
        results.append((loss, *torch.autograd.grad(loss, logits)))
    torch.testing.assert_close(*results)
