import sys
import time

from peer import publish_metrics, run_search, schedulers, start_runtime, tune

report_count = int(sys.argv[1])


def train(config):
    start_time = time.perf_counter()
    for step in range(1, report_count + 1):
        tune.report({"loss": 1 / step, "rate": step / (time.perf_counter() - start_time)})


def measure_report_rate(scheduler):
    return run_search(train, {}, metric="loss", mode="min", scheduler=scheduler)[0].metrics["rate"]


start_runtime()
publish_metrics(
    plain_rate=measure_report_rate(None),
    asha_rate=measure_report_rate(schedulers.ASHAScheduler(max_t=report_count)),
)
