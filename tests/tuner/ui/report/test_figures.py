import itertools
import math
import os

import pytest

import tuner as tune
from tuner.storage.nested_fits import record_nested_fit
from tuner.ui.report import style


def test_best_so_far_ignores_trials_without_score(store_experiment):
    results = store_experiment(
        [{"a": n} for n in range(6)], [3, math.nan, 5, ValueError(), 4, math.inf], mode="max"
    )
    dots, line = results.plot().data
    assert (dots.x, dots.y) == ((2, 4, 0), (5, 4, 3)) and (line.x, line.y) == ((0, 2, 4), (3, 5, 5))
    assert results.plot("best", mode="min").data[1].y[-1] == 3


def test_heat_map_cell_has_best_score(store_experiment):
    configs = [{"a": a, "b": b, "c": c} for a, b, c in itertools.product([10, 9], ["x", None], [0, 1])]
    figure = store_experiment(configs, [1, 2, 4, 3, 5, 6, None, None], grid="ab").plot("heatmap")
    assert (figure.layout.xaxis.ticktext, figure.layout.yaxis.ticktext) == (("9", "10"), ("x", "None"))
    assert list(map(list, figure.data[0].z)) == [[5, 1], [None, 3]]


def test_parameter_axes_have_declared_range_and_readable_log_ticks(store_experiment):
    configs = [{"lr": lr, "kind": kind} for lr in (0.002, 0.004, 0.03) for kind in "ab"]
    results = store_experiment(
        configs, [config["lr"] for config in configs], space={"lr": "loguniform(1e-05, 0.1)"}
    )
    layout = results.plot("parameters").layout
    assert layout.xaxis.type == "log" and layout.xaxis.range == pytest.approx((-5.2, -0.8))
    assert layout.xaxis.ticktext == ("0.002", "0.004", "0.03") and layout.xaxis2.ticktext == ("a", "b")
    assert list(map(style.format_tick, style.compute_log_ticks(1e-5, 1e-3))) == ["1e-5", "0.0001", "0.001"]
    assert style.compute_log_ticks(0.015, 0.12) == [0.02, 0.05, 0.1]


def test_pareto_front_has_undominated_trials(store_experiment):
    reports = [
        dict(zip(["loss", "speed", "size"], row, strict=True))
        for row in [(1, 1, 9), (2, 3, 9), (3, 2, 1), (4, 9, 9)]
    ]
    objectives = [("loss", "min"), ("speed", "max")]  # The fit's own metric is not among them.
    results = store_experiment([{"a": n} for n in range(4)], reports, metric="size", objectives=objectives)
    assert results.plot("pareto").data[-1].x == (1, 2, 4)


def test_long_curves_are_sampled_with_both_ends(store_experiment):
    results = store_experiment([{"a": 1}, {"a": 2}], [list(range(3000, 0, -1)), [9, 8]])
    other, best = results.plot("curves").data
    assert other.y == (9, 8) and len(best.y) <= 500 and (best.y[0], best.y[-1]) == (3000, 1)
    results = store_experiment([{"a": 1}, {"a": 2}], [1, 2], name="finished")
    assert [axis.label for axis in results.plot("parallel").data[0].dimensions] == ["a", "loss"]


def test_timeline_has_cpus_gpus_and_barriers(store_experiment):
    figure = store_experiment([{"a": n} for n in range(4)], [1, 2, 3, ValueError()], gpus=True).plot(
        "timeline"
    )
    lanes = [name.strip() for name in figure.layout.yaxis.ticktext]
    assert lanes == ["CPU 1", "CPU 2", "GPU 0 (0a2b3c4d)", "GPU 1 (1a2b3c4d)"]
    bars = {trace.name: list(zip(trace.y, trace.base, trace.x, strict=True)) for trace in figure.data}
    assert bars["GPU barrier"] == [(2, 9, 1), (3, 9, 1)] and bars["failed"] == [(1, 10, 2), (3, 10, 2)]


def test_timeline_shows_fits_inside_trials(two_cpus, tmp_path):
    def run_nested_fit(config):
        tune.run(lambda config: 1, num_samples=2, storage_path=tmp_path / "elsewhere", verbose=0)

    options = tune.RunConfig("outer", tmp_path, verbose=0)
    results = tune.Tuner(run_nested_fit, tune_config=tune.TuneConfig(num_samples=2), run_config=options).fit()
    figure = results.plot("timeline")
    assert {"CPU 1 ", "nested fit 1 ", "nested CPU 1 "} <= set(figure.layout.yaxis.ticktext)
    trials, fits = figure.data
    assert len(fits.x) == 2 and sum(f"inside trial {results[0].trial_id}" in t for t in trials.hovertext) == 2


def test_timeline_omits_directory_that_was_not_nested(store_experiment):
    foreign, private = store_experiment([{"a": 1}], [1]), store_experiment([{"a": 1}], [1], name="private")
    os.mkdir(foreign[0].path)
    record_nested_fit(foreign[0].path, private.experiment_path)
    assert [len(trace.x) for trace in foreign.plot("timeline").data] == [1]


def test_parallel_coordinates_limit_their_axes(store_experiment):
    results = store_experiment([{f"p{i}": n for i in range(200)} for n in range(2)], [1, 2])
    assert len(results.plot("parallel").data[0].dimensions) == 13


def test_unavailable_figure_raises_with_reason(store_experiment):
    results = store_experiment([{"a": 1}, {"a": 2}], [1, 2])
    for options, message in [
        ({"kind": "heatmpa"}, "Did you mean 'heatmap'"),
        ({"metric": "los"}, "Did you mean 'loss'"),
        ({"metric": "training_iteration"}, "a mode"),
        ({"kind": "heatmap"}, "no grid_search"),
        ({"kind": "importance"}, "at least 6"),
    ]:
        with pytest.raises(ValueError, match=message):
            results.plot(**options)


def test_timeline_marks_first_trial_as_pruned_if_later_ones_train_longer(store_experiment):
    figure = store_experiment([{"a": 1}, {"a": 2}], [[5], [3, 2, 1]]).plot("timeline")
    assert {trace.name: trace.customdata for trace in figure.data} == {
        "pruned or stopped": (0,),
        "done": (1,),
    }
