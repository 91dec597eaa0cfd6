"""Trivial trials in Optuna (one process, with its journal file), in joblib (no records), and in a bare fork loop."""

import json
import os
import random
import sys

peer, trial_count, storage_directory = os.environ["PEER"], int(sys.argv[1]), os.environ["STORAGE"]

if peer == "optuna":
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    journal = JournalStorage(JournalFileBackend(f"{storage_directory}/journal"))
    study = optuna.create_study(storage=journal, sampler=optuna.samplers.RandomSampler())
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1) ** 2, n_trials=trial_count)
elif peer == "joblib":
    from joblib import Parallel, delayed

    Parallel(n_jobs=2)(delayed(pow)(random.random(), 2) for _ in range(trial_count))
else:
    for index in range(trial_count):
        assert index < 2 or os.wait()[1] == 0
        if not os.fork():
            os.mkdir(f"{storage_directory}/{index}")
            for name in ("params.json", "params.pkl", "result.json", "progress.csv"):
                with open(f"{storage_directory}/{index}/{name}", "w") as file:
                    json.dump({"loss": random.random() ** 2}, file)
            os._exit(0)
    assert os.wait()[1] == os.wait()[1] == 0
