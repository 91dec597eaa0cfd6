"""This machine's resource limits, GPUs and memory readings."""
