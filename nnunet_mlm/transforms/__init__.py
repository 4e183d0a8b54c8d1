"""Intensity transforms, augmentation, masking and label corruption."""
