"""What an experiment decides. Nothing here touches a process, a file or a clock."""

from tuner.core.trial import Trial

__all__ = ["Trial"]
