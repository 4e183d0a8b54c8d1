"""Adaptation as plain functions and modules on tensors."""
