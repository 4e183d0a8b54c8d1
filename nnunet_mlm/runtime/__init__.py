"""Devices, seeding, distributed training and process settings."""
