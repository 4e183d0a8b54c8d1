"""The segmentation model and its predicted probabilities."""
