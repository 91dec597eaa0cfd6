"""A random forest that predicts the ranks of trials from their parameters."""

from typing import Any, NamedTuple

import numpy as np

from tuner.ui.report.axes import build_axis, select_active
from tuner.ui.report.study import InsufficientDataError, Study, TrialPoint

_MAX_PARAMETERS = 50
_TREE_COUNT = 24
_MAX_DEPTH = 7

type Array = np.ndarray[Any, Any]


class _Split(NamedTuple):
    column: int
    threshold: float
    left: _Tree
    right: _Tree


type _Tree = _Split | float


def compute_total_effects(study: Study, points: list[TrialPoint]) -> tuple[dict[str, float], float]:
    """Return each varying parameter's share of the total effects, and the forest's R² on held-out points."""
    ranks = _compute_ranks(points)
    if not ranks.std():
        raise InsufficientDataError("All trials have the same score.")
    generator = np.random.default_rng(0)
    columns = {name: _encode_parameter(study, name, points, generator) for name in study.tuned_names}
    columns = dict([(name, column) for name, column in columns.items() if column.std()][:_MAX_PARAMETERS])
    if not columns:
        raise InsufficientDataError("No parameter differs among the trials that have a score.")
    features = np.column_stack(list(columns.values()))
    # The first block is the data. Each other block has one column permuted.
    blocks = np.tile(features, (len(columns) + 1, 1, 1))
    for index in range(len(columns)):
        blocks[index + 1, :, index] = generator.permutation(features[:, index])
    predictions = np.zeros(blocks.shape[:2])
    held_out_sums, held_out_counts = np.zeros(len(points)), np.zeros(len(points))
    for _ in range(_TREE_COUNT):
        # Each tree gets the categories in another random order. Sorting them by rank would let a parameter
        # with many categories predict any ranks.
        for index, column in enumerate(columns.values()):
            if column.dtype.kind == "i":
                blocks[..., index] = generator.permutation(column.max() + 1)[blocks[..., index].astype(int)]
        rows = generator.integers(len(points), size=len(points))
        tree = _grow_tree(blocks[0, rows], ranks[rows], _MAX_DEPTH, max(2, len(points) // 100))
        prediction = _predict_ranks(tree, blocks.reshape(-1, len(columns))).reshape(predictions.shape)
        predictions += prediction
        is_held_out = np.bincount(rows, minlength=len(points)) == 0
        held_out_sums += prediction[0] * is_held_out
        held_out_counts += is_held_out
    effects = ((predictions[1:] - predictions[0]) ** 2).mean(axis=1)
    errors = (held_out_sums / np.maximum(held_out_counts, 1) - ranks)[held_out_counts > 0]
    shares = zip(columns, (effects / (effects.sum() or 1)).tolist(), strict=True)
    return dict(shares), max(1 - float(np.mean(errors**2) / ranks.var()), 0)


def _compute_ranks(points: list[TrialPoint]) -> Array:
    """Return each point's quantile within its own experiment, since folds differ in difficulty. Ties share one."""
    ranks = np.zeros(len(points))
    indexes_by_experiment: dict[str, list[int]] = {}
    for index, point in enumerate(points):
        indexes_by_experiment.setdefault(point.state.path, []).append(index)
    for indexes in indexes_by_experiment.values():
        first_ranks: dict[tuple[bool, float | None], int] = {}
        for rank, index in enumerate(indexes):
            key = points[index].is_partial, points[index].score
            ranks[index] = first_ranks.setdefault(key, rank) / len(indexes)
    return ranks


def _encode_parameter(study: Study, name: str, points: list[TrialPoint], generator: Any) -> Array:
    """Return a column of float coordinates for a numeric parameter, or else of integer category indexes."""
    active_points = select_active(points, name)
    axis = build_axis(study, name, active_points)
    if not axis.is_numeric and all(name in point.parameters for point in points):
        axis, active_points = build_axis(study, name, points), points  # None is then a category.
    if not active_points:
        return np.zeros(len(points))
    active_set = set(active_points)
    is_active = np.array([point in active_set for point in points])
    values = np.array(axis.get_positions(), float if axis.is_numeric else int)
    # Random draws where it is inactive: a constant there would let it stand in for the parameter that it depends on.
    column: Array = generator.choice(values, len(points))
    column[is_active] = values
    return column


def _grow_tree(features: Array, targets: Array, depth: int, min_leaf_size: int) -> _Tree:
    count = len(targets)
    if depth == 0 or count < 2 * min_leaf_size:
        return float(targets.mean())
    order = features.argsort(axis=0)
    sorted_features = np.take_along_axis(features, order, axis=0)
    left_sums, left_counts = (
        (targets - targets.mean())[order].cumsum(axis=0)[:-1],
        np.arange(1, count)[:, None],
    )
    is_valid = (np.diff(sorted_features, axis=0) > 0) & (
        np.minimum(left_counts, count - left_counts) >= min_leaf_size
    )
    gains = np.where(is_valid, left_sums**2 / (left_counts * (count - left_counts)), 0)
    row, column = map(int, np.unravel_index(gains.argmax(), gains.shape))
    if gains[row, column] < 1e-15:
        return float(targets.mean())
    is_left = features[:, column] <= sorted_features[row, column]
    subtrees = (
        _grow_tree(features[side], targets[side], depth - 1, min_leaf_size) for side in (is_left, ~is_left)
    )
    return _Split(column, float(sorted_features[row : row + 2, column].mean()), *subtrees)


def _predict_ranks(tree: _Tree, features: Array) -> Array:
    predictions = np.empty(len(features))
    stack = [(tree, np.arange(len(features)))]
    while stack:
        node, rows = stack.pop()
        if isinstance(node, _Split):
            is_left = features[rows, node.column] <= node.threshold
            stack += [(node.left, rows[is_left]), (node.right, rows[~is_left])]
        else:
            predictions[rows] = node
    return predictions
