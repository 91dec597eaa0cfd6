"""Searches over a command, described by a sweep file in the format of Weights & Biases."""
