"""The optimizer step, EMA and the supervised loss."""
