"""Network architectures and layers."""
