"""Volumes, directories and atomic writes."""
