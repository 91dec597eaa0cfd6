"""Replicates directories of the driver's machine on machines that don't share them, for `runtime.files`."""
