"""Time and peak memory, each beside its baseline."""
