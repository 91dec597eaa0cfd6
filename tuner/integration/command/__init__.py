"""Tunes an external program: the config goes into its arguments, and its output becomes reports."""

from tuner.integration.command.metric_parser import CommandError
from tuner.integration.command.trainable import command

__all__ = ["CommandError", "command"]
