"""Tuning tasks as tables of learning curves: a config gets the curve of the nearest row."""

from pathlib import Path

import numpy as np

import searchers

EPOCH_COUNT, EPOCH_BUDGET, WORKER_COUNT = 25, 500, 4


class CurveTable:
    """One `.npz` file, with the arrays names, lower, upper, log, integer, configs, curves and weights."""

    def __init__(self, path):
        self.name, self.arrays = Path(path).stem, dict(np.load(path))
        self.names = self.arrays["names"].tolist()
        self.space = {name: self._create_domain(index) for index, name in enumerate(self.names)}
        self._scaled_configs = self._scale_values(self.arrays["configs"])

    def get_curve(self, config):
        point = self._scale_values([config[name] for name in self.names])
        return self.arrays["curves"][((self._scaled_configs - point) ** 2).sum(1).argmin()].tolist()

    def compute_regrets(self, losses):
        """Return the regret after each loss: 0 at the table's best loss, and 1 at that of its median row."""
        best_losses = self.arrays["curves"].min(1)
        return (np.minimum.accumulate(losses) - best_losses.min()) / (
            np.median(best_losses) - best_losses.min()
        )

    def _create_domain(self, index):
        lower, upper, is_log = (self.arrays[key][index].item() for key in ("lower", "upper", "log"))
        if self.arrays["integer"][index]:
            return (searchers.lograndint if is_log else searchers.randint)(int(lower), int(upper) + 1)
        return (searchers.loguniform if is_log else searchers.uniform)(lower, upper)

    def _scale_values(self, values):
        return np.log(values, out=np.array(values, float), where=self.arrays["log"]) * self.arrays["weights"]


def load_tables(directory):
    """Return pairs of a table and the next one of its family, which has the same search space."""
    tables = [CurveTable(path) for path in sorted(Path(directory).glob("*.npz"))]
    if not tables:
        raise SystemExit(f"{directory} has no .npz files.")
    pairs = []
    for table in tables:
        family = [other for other in tables if other.names == table.names]
        pairs.append((table, family[(family.index(table) + 1) % len(family)]))
    return pairs
