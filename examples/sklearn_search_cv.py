"""SearchCV in place of GridSearchCV or RandomizedSearchCV, over a pipeline."""

from sklearn.datasets import load_breast_cancer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import tuner as tune
from tuner.integration.sklearn import SearchCV

x, y = load_breast_cancer(return_X_y=True)

search = SearchCV(
    make_pipeline(StandardScaler(), SVC()),
    {"svc__C": tune.loguniform(0.1, 100), "svc__kernel": ["linear", "rbf"]},
    num_samples=3,
    cv=3,
    random_state=0,
).fit(x, y)

print(f"Best accuracy: {search.best_score_:.3f} with {search.best_params_}")
