"""Follows the working directories of submitters, which may be renamed while their tasks are queued."""

import os
from contextlib import chdir, suppress

from runtime.protocol.wire import Descriptor

_MAX_DIRECTORIES = 8


class WorkingDirectories:
    """Holds the most recently used directories open."""

    def __init__(self) -> None:
        self._descriptors: dict[str, Descriptor] = {}

    def resolve_path(self, path: str) -> str:
        """Return the current path of the directory that was at `path` when this method last found one there."""
        descriptor = self._descriptors.pop(path, None)
        current_path = path
        with suppress(OSError):
            if os.path.isdir(path):
                descriptor = descriptor or Descriptor(os.open(path, os.O_RDONLY))
            elif descriptor:
                with chdir(descriptor.fd):
                    current_path = os.getcwd()
        if descriptor:
            self._descriptors[path] = descriptor
            if len(self._descriptors) > _MAX_DIRECTORIES:
                del self._descriptors[next(iter(self._descriptors))]
        return current_path
