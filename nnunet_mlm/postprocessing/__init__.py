"""Corrections of finished masks and of pseudo-labels."""
