"""Callbacks that write results to TensorBoard's files and to experiment trackers."""
