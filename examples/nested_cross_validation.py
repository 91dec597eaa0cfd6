"""Nested cross-validation: a search inside each outer fold, all folds at once, and one table at the end."""

import time

from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.svm import SVC

import runtime as ray
import tuner as tune

STUDY = time.strftime("nested_cv_%Y-%m-%d_%H-%M-%S")


def cross_validate(config, x, y):
    return {"inner_accuracy": cross_val_score(SVC(**config), x, y, cv=3).mean()}


@ray.remote
def evaluate_fold(fold, x, y, train, test):
    """Choose a model on this fold's training part alone, then score it on the part held out."""
    tuner = tune.Tuner(
        tune.with_parameters(cross_validate, x=x[train], y=y[train]),
        param_space={"C": tune.loguniform(0.1, 100), "gamma": tune.loguniform(1e-4, 1e-2)},
        tune_config=tune.TuneConfig(metric="inner_accuracy", mode="max", num_samples=6, seed=fold),
        run_config=tune.RunConfig(name=f"{STUDY}/fold{fold}", tags={"fold": fold}, verbose=0),
    )
    best = tuner.fit().get_best_result()
    return SVC(**best.config).fit(x[train], y[train]).score(x[test], y[test])


x, y = load_digits(return_X_y=True)
folds = StratifiedKFold(3, shuffle=True, random_state=0).split(x, y)
scores = ray.get([evaluate_fold.remote(fold, x, y, train, test) for fold, (train, test) in enumerate(folds)])

table = tune.load(STUDY, best=True).set_index("tags/fold").sort_index()
table["test_accuracy"] = scores
print(table[["config/C", "config/gamma", "inner_accuracy", "test_accuracy"]].to_string())
print(f"Expected accuracy: {table['test_accuracy'].mean():.3f}")
