"""Upgrades what earlier releases stored, as plain data. No other package knows an earlier format."""
