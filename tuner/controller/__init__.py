"""What runs in the process that calls `fit()`. It starts at `fit.py`."""
