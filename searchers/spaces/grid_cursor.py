"""Enumerates a conditional grid, whose axes are discovered during each traversal."""

from collections.abc import Sequence


class GridCursor:
    """One traversal of the grid. It selects the indices in `position`, and index 0 on further axes."""

    def __init__(self, position: Sequence[int]) -> None:
        self._position = position
        self.indices: list[int] = []
        self._axis_sizes: list[int] = []

    def select_index(self, axis_size: int) -> int:
        """Return the index on the next axis, which has `axis_size` values."""
        depth = len(self.indices)
        index = min(self._position[depth], axis_size - 1) if depth < len(self._position) else 0
        self.indices.append(index)
        self._axis_sizes.append(axis_size)
        return index

    def get_next_position(self) -> list[int] | None:
        """Return the position of the next traversal, or None if this one was the last."""
        for depth in reversed(range(len(self.indices))):
            if self.indices[depth] + 1 < self._axis_sizes[depth]:
                return [*self.indices[:depth], self.indices[depth] + 1]
        return None
