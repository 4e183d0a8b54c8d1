"""Everything that imports nnU-Net."""
