import os
from importlib.util import find_spec

import pytest

import tuner as tune
from tuner.schedulers import ASHAScheduler, PopulationBasedTraining

pytestmark = pytest.mark.skipif(
    not (find_spec("keras") and find_spec("torch")), reason="needs Keras on torch"
)


def train(config):
    import keras
    import numpy as np

    from tuner.integration.keras import TuneReportCheckpointCallback, resume

    keras.utils.set_random_seed(0)
    x = np.linspace(-1, 1, 32, dtype="float32").reshape(-1, 1)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(config.get("lr", 0.1)), "mse")
    initial_epoch = resume(model)

    def end_epoch(epoch, logs):
        logs["lr"] = float(model.optimizer.learning_rate.numpy())
        if initial_epoch == 0 and epoch == config.get("crash_at"):
            os._exit(1)

    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=end_epoch),
        TuneReportCheckpointCallback(**config.get("options", {})),
    ]
    options = {"batch_size": 16, "shuffle": False, "verbose": 0, "validation_data": (x, 3 * x)}
    model.fit(x, 3 * x, epochs=4, initial_epoch=initial_epoch, callbacks=callbacks, **options)


def test_resumed_trial_equals_uninterrupted_trial(run_fit):
    retry = tune.FailureConfig(max_failures=1)
    uninterrupted, resumed = run_fit(train, {"crash_at": tune.grid_search([None, 2])}, failure_config=retry)
    assert resumed.metrics["iterations_since_restore"] == 2
    assert list(resumed.metrics_dataframe["val_loss"]) == list(uninterrupted.metrics_dataframe["val_loss"])
    assert uninterrupted.metrics["training_iteration"] == 4
    assert os.path.isfile(os.path.join(uninterrupted.checkpoint.path, "model.keras"))
    assert not [name for name in os.listdir(uninterrupted.path) if name.startswith(".saving")]


def test_checkpoint_within_epoch_records_earlier_epochs(run_fit):
    def save_within_epoch(config):
        import keras

        from tuner.integration.keras import TuneReportCheckpointCallback

        callback = TuneReportCheckpointCallback(checkpoint_on="train_batch_end")
        callback.set_model(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
        callback.on_epoch_begin(7, {})
        callback.on_train_batch_end(0, {"loss": 1})

    assert run_fit(save_within_epoch)[0].checkpoint.get_metadata()["epochs_done"] == 7


def test_renamed_metrics_with_asha(run_fit):
    space = {"lr": tune.grid_search([0.5, 0.001]), "options": {"metrics": {"score": "val_loss"}}}
    better, worse = run_fit(
        train, space, scheduler=ASHAScheduler(), metric="score", mode="min", max_concurrent_trials=1
    )
    assert (better.metrics["training_iteration"], worse.metrics["training_iteration"]) == (4, 1)
    assert "loss" not in better.metrics


def test_batch_events_and_invalid_options(run_fit):
    options = [
        {"report_metrics_on": "train_batch_end", "checkpoint_on": "train_end", "metrics": "loss"},
        {"metrics": ["val_los"]},
        {"checkpoint_on": "epoch"},
    ]
    batches, misspelled, no_event = run_fit(train, {"options": tune.grid_search(options)})
    assert (batches.metrics["training_iteration"], len(batches.best_checkpoints)) == (9, 1)
    assert "Did you mean 'val_loss'" in str(misspelled.error)
    assert "checkpoint_on can't be 'epoch'" in str(no_event.error)


def test_clone_keeps_new_learning_rate(run_fit):
    pbt = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        custom_explore_fn=lambda config: {"lr": 0.25},
        synch=True,
    )
    results = run_fit(
        train, {"lr": tune.grid_search([0.5, 0.001])}, scheduler=pbt, metric="val_loss", mode="min"
    )
    assert [result.metrics["lr"] for result in results] == [0.5, 0.25]
    assert results[1].metrics["val_loss"] < results[0].metrics_dataframe["val_loss"][1]


def build_subclassed_model(config):
    import keras

    class Regressor(keras.Model):
        def __init__(self, backbone):
            super().__init__()
            self.backbone = backbone

        def call(self, inputs, training=False):
            return self.backbone(inputs, training=training)

    layers = [
        keras.Input((4,)),
        keras.layers.Dense(32, "relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(1),
    ]
    model = Regressor(keras.Sequential(layers)) if config["is_subclassed"] else keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    model(keras.ops.zeros((1, 4)))
    return model


@pytest.mark.parametrize("is_subclassed", [False, True])
def test_resume_keeps_callback_state_and_result_is_restored_epoch(run_fit, is_subclassed):
    import keras
    import numpy as np

    from tuner.integration.keras import TuneReportCheckpointCallback, load_best_model, resume

    x, y = np.split(np.random.default_rng(0).normal(size=(48, 5)).astype("float32"), [4], axis=1)

    def train_until_overfit(config):
        keras.utils.set_random_seed(0)
        model = build_subclassed_model(config)
        initial_epoch = resume(model)

        def crash(epoch, logs):
            if initial_epoch == 0 and early_stopping.wait == config["crash_at_wait"]:
                os._exit(1)

        early_stopping = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
        callbacks = [
            TuneReportCheckpointCallback(),
            keras.callbacks.LambdaCallback(on_epoch_begin=crash),
            early_stopping,
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.9),
            keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
        ]
        options = {"batch_size": 16, "epochs": 40, "initial_epoch": initial_epoch, "verbose": 0}
        model.fit(x[:32], y[:32], validation_data=(x[32:], y[32:]), callbacks=callbacks, **options)

    space = {"crash_at_wait": tune.grid_search([None, 3]), "is_subclassed": is_subclassed}
    results = run_fit(
        train_until_overfit,
        space,
        failure_config=tune.FailureConfig(max_failures=1),
        metric="val_loss",
        mode="min",
    )
    uninterrupted, resumed = results
    losses = list(uninterrupted.metrics_dataframe["val_loss"])
    assert resumed.metrics["iterations_since_restore"] < len(losses) < 40
    assert list(resumed.metrics_dataframe["val_loss"]) == losses and losses[-1] == min(losses)
    model = load_best_model(results, build_subclassed_model if is_subclassed else None)
    assert model.evaluate(x[32:], y[32:], verbose=0) == pytest.approx(min(losses))
    model.load_weights(f"{resumed.path}/best.weights.h5")
    assert model.evaluate(x[32:], y[32:], verbose=0) == pytest.approx(min(losses))
