"""Grids in millimeters, orientation, resampling, bounding boxes and connected components."""
