"""Hugging Face's Trainer, on a model that is built from a config."""

from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("transformers"), reason="requires transformers")

SCRIPT = """
    import glob, os
    import tuner
    tuner.install_ray_alias()
    import torch
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from tuner.integration.transformers import TuneReportCheckpointCallback, checkpoint_path

    DATA = [{"input_ids": torch.tensor([n % 2, 2]), "labels": n % 2} for n in range(8)]

    def build_model():
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        return BertForSequenceClassification(BertConfig(vocab_size=3, **sizes))

    def build_trainer(callbacks=(), **options):
        arguments = TrainingArguments(
            "out", num_train_epochs=3, eval_strategy="epoch", save_strategy="epoch", use_cpu=True, report_to="none",
            disable_tqdm=True, **options,
        )
        data = {"train_dataset": DATA, "eval_dataset": DATA}
        return Trainer(args=arguments, model_init=build_model, callbacks=list(callbacks), **data)

    def train(config):
        path = checkpoint_path()

        class Crash(TrainerCallback):
            def on_epoch_begin(self, args, state, control, **kwargs):
                if state.global_step == config["crash_at"] and path is None:
                    os._exit(1)

        build_trainer([Crash(), TuneReportCheckpointCallback()], learning_rate=0.05).train(path)

    space = {"crash_at": tune.grid_search([None, 2])}
    options = tune.RunConfig(verbose=0, failure_config=tune.FailureConfig(max_failures=1))
    uninterrupted, resumed = tune.Tuner(train, param_space=space, run_config=options).fit()
    assert resumed.error is None, resumed.error
    assert (resumed.metrics["training_iteration"], resumed.metrics["iterations_since_restore"]) == (3, 1)
    assert list(resumed.metrics_dataframe["eval_loss"]) == list(uninterrupted.metrics_dataframe["eval_loss"])
    assert len(glob.glob(f"{resumed.path}/**/model.safetensors", recursive=True)) == 3

    best = build_trainer().hyperparameter_search(
        lambda _: {"learning_rate": tune.grid_search([1e-6, 0.01])}, n_trials=1, backend="ray",
        scheduler=ASHAScheduler(metric="objective", mode="min"),
    )
    assert best.objective == min(trial.last_result["objective"] for trial in best.run_summary.trials)
"""


def test_callback_resumes_and_hyperparameter_search_runs_through_ray_alias(run_script):
    run_script(SCRIPT, env={"HF_HUB_OFFLINE": "1"})
