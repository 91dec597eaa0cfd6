"""`CurveSearch` in real fits."""

import textwrap

SCRIPT_PREFIX = """
    import tempfile
    import warnings
    from collections import Counter
    from pathlib import Path

    import runtime
    import tuner as tune
    from searchers import CurveSearch

    runtime.init(num_cpus=2)
    storage = tempfile.TemporaryDirectory()
    log_path = Path(storage.name, "epochs.log")

    def train(config):
        checkpoint = tune.get_checkpoint()
        first_epoch = int(Path(checkpoint.path, "epoch").read_text()) if checkpoint else 0
        for epoch in range(first_epoch + 1, 10):
            with log_path.open("a") as file:
                print(tune.get_context().get_trial_id(), epoch, file=file)
            with tempfile.TemporaryDirectory() as directory:
                Path(directory, "epoch").write_text(str(epoch))
                checkpoint = tune.Checkpoint.from_directory(directory) if config["saves"] else None
                metrics = {"val": {"score": -abs(config["x"] - 0.8) - 1 / epoch}, "step": 10 * epoch}
                tune.report(metrics, checkpoint=checkpoint)

    def run_fit(searcher, name, num_samples, saves=True, trainable=train, **options):
        results = tune.Tuner(
            trainable,
            param_space={"x": tune.uniform(0, 1), "saves": saves},
            tune_config=tune.TuneConfig(
                metric="val/score", mode="max", search_alg=searcher, num_samples=num_samples, seed=0, **options
            ),
            run_config=tune.RunConfig(name=name, storage_path=storage.name, resume=True, verbose=0),
        ).fit()
        assert len(results) == num_samples and {result.status for result in results} == {"TERMINATED"}
        return results
"""


def run_fits(run_script, source):
    output = run_script(textwrap.dedent(SCRIPT_PREFIX) + textwrap.dedent(source) + "print('passed')").stdout
    assert "passed" in output, output


def test_fit_pauses_or_stops_trials_and_trains_no_epoch_twice(run_script):
    run_fits(
        run_script,
        """
        for saves, searcher in [(True, CurveSearch(90, time_attr="step")), (False, CurveSearch())]:
            results = run_fit(searcher, f"saves_{saves}", 18, saves)
            best = results.get_best_result()
            assert best.metrics["training_iteration"] == 9 and abs(best.config["x"] - 0.8) < 0.1
            reasons = Counter(result.stop_reason for result in results)
            assert reasons["outperformed at step=10" if saves else "outperformed at training_iteration=1"] > 4, reasons
        assert set(Counter(log_path.read_text().splitlines()).values()) == {1}
        assert not [entry for entry in warnings.filters if entry[2].__module__.startswith("scipy")]
        """,
    )


def test_fit_is_reproducible_resumable_and_usable_as_warm_start(run_script):
    run_fits(
        run_script,
        """
        def get_outcomes(results):
            return [(result.config["x"], result.metrics["training_iteration"]) for result in results]

        first, second = (run_fit(CurveSearch(9), name, 10, max_concurrent_trials=1) for name in "ab")
        assert get_outcomes(first) == get_outcomes(second)
        resumed = run_fit(CurveSearch(9), "a", 14)
        assert len({result.config["x"] for result in resumed}) == 14
        assert set(Counter(log_path.read_text().splitlines()).values()) == {1}
        assert len(tune.Tuner.restore(resumed.experiment_path, train).fit()) == 14
        for name, warm_start in [("grid", resumed), ("directory", [Path(resumed.experiment_path)])]:
            results = run_fit(CurveSearch(warm_start=warm_start), name, 2, trainable=lambda config: {"val/score": 0})
            assert abs(results[0].config["x"] - 0.8) < 0.1
        """,
    )


def test_extension_has_its_own_finalists_and_higher_max_t_trains_them_further(run_script):
    run_fits(
        run_script,
        """
        def get_epoch_counts(max_t, num_samples):
            results = run_fit(CurveSearch(max_t), "extended", num_samples)
            return [result.metrics["training_iteration"] for result in results]

        first_counts, extended_counts = get_epoch_counts(3, 4), get_epoch_counts(3, 8)
        assert first_counts.count(3) >= 3 and extended_counts[4:].count(3) >= 3, extended_counts
        longer_counts = get_epoch_counts(4, 8)
        assert longer_counts == [4 if count == 3 else count for count in extended_counts], longer_counts
        assert get_epoch_counts(4, 8) == longer_counts
        assert set(Counter(log_path.read_text().splitlines()).values()) == {1}
        for max_t, expected in ((4, "was 4, now 3"), (None, "was inf, now 3")):
            get_epoch_counts(max_t, 8)
            try:
                get_epoch_counts(3, 8)
            except ValueError as error:
                assert f"search_alg.max_t: {expected}" in str(error)
            else:
                raise AssertionError("A lower max_t was accepted.")
        """,
    )
