"""What every trial scheduler must do, on simulated trials."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tuner as tune
from searchers import BasicVariantGenerator, ConcurrencyLimiter
from tuner import Trial
from tuner.core import records
from tuner.core.rules import ResumeOptions
from tuner.schedulers import ASHAScheduler, HyperBandScheduler, MedianStoppingRule, PopulationBasedTraining

pytestmark = pytest.mark.filterwarnings("ignore:PopulationBasedTraining copies")


def create_pbt(**options):
    mutations = {"lr": tune.uniform(0, 1)}
    return PopulationBasedTraining(
        perturbation_interval=2, hyperparam_mutations=mutations, log_config=False, **options
    )


SCHEDULERS = {
    "asha": lambda **o: ASHAScheduler(max_t=9, reduction_factor=2, **o),
    "asha_brackets": lambda **o: ASHAScheduler(max_t=9, reduction_factor=2, brackets=3, **o),
    "hyperband": lambda **o: HyperBandScheduler(max_t=9, **o),
    "median": lambda **o: MedianStoppingRule(grace_period=1, **o),
    "median_soft": lambda **o: MedianStoppingRule(grace_period=1, hard_stop=False, **o),
    "pbt": create_pbt,
    "pbt_synch": lambda **o: create_pbt(synch=True, **o),
}
QUALITIES = random.Random(0).sample(range(1, 21), 20)
every_scheduler = pytest.mark.parametrize("make_scheduler", SCHEDULERS.values(), ids=SCHEDULERS)


def summarize_trials(trials):
    return [(trial.config, trial.status, trial.last_result["training_iteration"]) for trial in trials]


def list_decisions(simulation):
    return [r for r in simulation.journal if isinstance(r, records.CommandIssued | records.Cloned)]


@every_scheduler
@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    count=st.integers(1, 16),
    worker_count=st.integers(1, 4),
    limit=st.sampled_from([None, 1, 2]),
    limiter=st.booleans(),
    checkpoint_interval=st.integers(0, 2),
    trend=st.sampled_from([-1, 0, 1]),
)
def test_fit_ends_under_random_failures_and_restores(
    simulate, make_scheduler, seed, count, worker_count, limit, limiter, checkpoint_interval, trend
):
    rng = random.Random(seed)

    def measure(q, step):
        return rng.choices(
            [rng.random() + trend * step, math.nan, math.inf, -math.inf, None], [20, 2, 1, 1, 1]
        )[0]

    searcher = ConcurrencyLimiter(BasicVariantGenerator(), 2, batch=True) if limiter else None
    simulation = simulate(
        make_scheduler(),
        range(count),
        measure,
        checkpoint_interval=checkpoint_interval,
        max_concurrent_trials=limit,
        search_alg=searcher,
    )
    for _ in range(rng.randrange(200)):
        if simulation.state.end_reason:
            break
        trial, chance = rng.choice(simulation.get_runnable_trials(worker_count)), rng.random()
        if chance < 0.02:
            simulation.start_fit(
                ResumeOptions(errored=rng.random() < 0.5, errored_from_scratch=rng.random() < 0.3)
            )
        elif chance < 0.03:  # killed between a report and what was decided about it
            while isinstance(simulation.journal[-1], records.CommandIssued | records.Cloned | records.Queued):
                simulation.journal.pop()
            simulation.start_fit()
        elif chance < 0.06 and simulation.tasks[trial].has_started:
            simulation.fail_task(trial)
        else:
            simulation.step_task(trial)
    trials = simulation.run_to_end(worker_count, max_event_count=5000)
    assert len(trials) == count
    assert all(trial.is_finished() for trial in trials)
    assert all(
        saved.reference_count == sum(t.checkpoint is saved for t in trials)
        for t in trials
        for saved in t.checkpoints.values()
    )


@every_scheduler
@pytest.mark.parametrize("worker_count", [1, 3])
def test_best_trial_completes_and_others_get_decisions(simulate, make_scheduler, worker_count):
    simulation = simulate(make_scheduler(), QUALITIES)
    best = simulation.run_to_end(worker_count)[QUALITIES.index(20)]
    assert (best.config["q"], best.status, best.last_result["training_iteration"]) == (
        20,
        Trial.TERMINATED,
        9,
    )
    assert len(list_decisions(simulation)) > 5


@every_scheduler
def test_min_mode_mirrors_max_mode(simulate, make_scheduler):
    lowest = simulate(make_scheduler(), QUALITIES, lambda q, step: -q, mode="min").run_to_end()
    assert summarize_trials(lowest) == summarize_trials(simulate(make_scheduler(), QUALITIES).run_to_end())


@every_scheduler
def test_nan_is_the_worst_score(simulate, make_scheduler):
    with_nan = simulate(make_scheduler(), QUALITIES, lambda q, step: math.nan if q == 1 else q).run_to_end()
    with_lowest = simulate(
        make_scheduler(), QUALITIES, lambda q, step: -math.inf if q == 1 else q
    ).run_to_end()
    assert summarize_trials(with_nan) == summarize_trials(with_lowest)


@every_scheduler
@pytest.mark.parametrize("events", [7, 40, 90])
def test_restore_rebuilds_scheduler_state(simulate, make_scheduler, events):
    def to_comparable(value):
        if isinstance(value, Trial | tune.Checkpoint):
            return repr(value)
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, list | tuple):
            return list(map(to_comparable, value))
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        return value if fields is None else {key: to_comparable(value) for key, value in fields.items()}

    simulation = simulate(make_scheduler(), QUALITIES)
    for event in range(events):
        runnable_trials = simulation.get_runnable_trials(2)
        simulation.step_task(runnable_trials[event % len(runnable_trials)])
    before = to_comparable(simulation.plan.scheduler)
    simulation.tune.scheduler = make_scheduler()
    simulation.restore_fit()
    assert to_comparable(simulation.plan.scheduler) == before


@every_scheduler
def test_finished_fit_resumes_with_more_samples(simulate, make_scheduler):
    simulation = simulate(make_scheduler(), QUALITIES[:7])
    first = summarize_trials(simulation.run_to_end())
    simulation.tune.num_samples = 2
    simulation.start_fit()
    trials = simulation.run_to_end()
    assert summarize_trials(trials[:7]) == first
    assert [trial.status for trial in trials] == [Trial.TERMINATED] * 14


@every_scheduler
def test_scheduler_object_is_reusable(simulate, make_scheduler):
    scheduler = make_scheduler()
    simulate(scheduler, QUALITIES, mode="min").run_to_end()
    assert summarize_trials(simulate(scheduler, QUALITIES).run_to_end()) == summarize_trials(
        simulate(make_scheduler(), QUALITIES).run_to_end()
    )


@every_scheduler
def test_conflicting_or_missing_mode_is_refused(simulate, make_scheduler):
    assert simulate(make_scheduler(metric="score", mode="max"), [1], metric=None, mode=None).run_to_end()
    with pytest.raises(ValueError, match="one place"):
        simulate(make_scheduler(mode="min"), [1])
    with pytest.raises(ValueError, match="requires a mode"):
        simulate(make_scheduler(), [1], mode=None)
