"""A search on SLURM jobs that start and end with its trials. Run it where `sbatch` works.

python examples/slurm_cluster.py --queue short --cores 8 --memory 16GB --jobs 20
"""

import argparse
import time

from dask_jobqueue import SLURMCluster

import runtime
import tuner as tune


def train(config):
    for epoch in range(1, 6):
        time.sleep(0.5)
        tune.report({"loss": (config["lr"] - 0.03) ** 2 + 1 / epoch})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--queue", help="the SLURM partition")
    parser.add_argument("--cores", type=int, default=1, help="of each job")
    parser.add_argument("--memory", default="2GB", help="of each job")
    parser.add_argument("--jobs", type=int, default=2, help="the maximum number of jobs")
    parser.add_argument("--interface", help="the network that connects the nodes, such as ib0")
    options = parser.parse_args()

    cluster = SLURMCluster(
        queue=options.queue,
        cores=options.cores,
        memory=options.memory,
        interface=options.interface,
        processes=1,  # One worker a job: it starts a process for each trial itself.
        walltime="01:00:00",  # A trial whose job ends resumes in another, from its last checkpoint.
        security=True,  # Without TLS, anyone on the network could run code as you.
        shared_temp_directory=".",  # For the keys, which the jobs must be able to read.
        scheduler_options={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, runtime.init(address=cluster):
        cluster.adapt(minimum=0, maximum=options.jobs)
        results = tune.Tuner(
            train,
            param_space={"lr": tune.loguniform(1e-3, 1e-1)},
            tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=8),
        ).fit()
        print(f"{len(runtime.nodes())} machines were used. Best config: {results.get_best_result().config}")


if __name__ == "__main__":
    main()
