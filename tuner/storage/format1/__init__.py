"""Reads what only experiments of format 1 hold: its `tuner.pkl`, and its checksums of data."""
