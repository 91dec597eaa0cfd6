"""`SearchCV`, compared with `GridSearchCV`."""

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

import tuner as tune
from searchers import OptunaSearch
from tuner.integration.sklearn import SearchCV

X, Y = load_iris(return_X_y=True)
PIPELINE = make_pipeline(StandardScaler(), SVC())

pytestmark = pytest.mark.usefixtures("running_runtime")


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ({"svc__C": [0.01, 1], "svc__kernel": ["rbf", "linear"]}, {"return_train_score": True}),
        ([{"svc__C": np.array([0.1, 2])}, {"standardscaler": [MinMaxScaler(), "passthrough"]}], {}),
        ({"svc__C": [0.01, 1]}, {"scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"}),
    ],
)
def test_results_equal_those_of_grid_search(grid, options):
    actual, expected = (
        search(PIPELINE, grid, cv=GroupKFold(3), **options).fit(X, Y, groups=np.arange(150) % 5)
        for search in (SearchCV, GridSearchCV)
    )
    assert actual.cv_results_.keys() == expected.cv_results_.keys()
    for key in expected.cv_results_:
        assert "time" in key or str(actual.cv_results_[key]) == str(expected.cv_results_[key]), key
    assert actual.best_score_ == expected.best_score_ and (actual.predict(X) == expected.predict(X)).all()


def test_failed_fit_gets_error_score_or_raises():
    with pytest.warns((FitFailedWarning, UserWarning)):
        assert SearchCV(SVC(), {"C": [-1, 1]}).fit(X, Y).best_params_ == {"C": 1}
    with pytest.raises(ValueError, match="'C' parameter"):
        SearchCV(SVC(), {"C": [-1, 1]}, error_score="raise").fit(X, Y)


@pytest.mark.parametrize(
    ("domain", "search_alg"), [(stats.loguniform(0.1, 10), None), (tune.loguniform(0.1, 10), OptunaSearch())]
)
def test_sampled_search_nests_under_cross_validate(domain, search_alg):
    search = SearchCV(
        PIPELINE, {"svc__C": domain}, num_samples=3, search_alg=search_alg, cv=2, random_state=0
    )
    scores = cross_validate(search, X, Y, cv=2, return_estimator=True, error_score="raise")
    assert (
        min(scores["test_score"]) > 0.8 and len(set(scores["estimator"][0].cv_results_["param_svc__C"])) == 3
    )


@pytest.mark.timeout(600)
def test_estimator_checks_pass_as_for_grid_search(run_script):
    # In a script, because the checks run hundreds of fits, and pytest's process has far more state to transfer.
    run_script("""
        from sklearn.linear_model import Ridge
        from sklearn.model_selection import GridSearchCV
        from sklearn.utils.estimator_checks import check_estimator
        from tuner.integration.sklearn import SearchCV

        def get_failed_checks(search_class):
            search = search_class(Ridge(), {"alpha": [1.0]}, cv=2, error_score="raise")
            results = check_estimator(search, on_fail=None, on_skip=None)
            return {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}

        failures = get_failed_checks(SearchCV)
        assert failures.keys() <= get_failed_checks(GridSearchCV).keys(), failures
    """)
