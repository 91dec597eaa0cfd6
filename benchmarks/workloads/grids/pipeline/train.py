"""A cross-validated scikit-learn pipeline in the ordinary layout."""

import data
from model import build_pipeline
from peer import run_grid, tune
from sklearn.model_selection import cross_val_score

GRID = {"component_count": [8, 16, 32, 48], "C": [0.1, 1, 10], "kernel": ["rbf", "poly"]}


def train(config):
    tune.report({"accuracy": cross_val_score(build_pipeline(config), data.IMAGES, data.LABELS, cv=5).mean()})


if __name__ == "__main__":
    run_grid(train, GRID)
