"""A Keras grid search, with a fresh process for each trial and the results in a CSV file.

KERAS_BACKEND=torch python examples/keras_grid.py
"""

import keras
from sklearn.datasets import load_digits

import tuner as tune
from tuner.integration.keras import TuneReportCheckpointCallback, load_best_model, resume

images, labels = load_digits(return_X_y=True)


def train(config):
    layers = [keras.layers.Dense(config["units"], "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    optimizer = keras.optimizers.Adam(config["lr"])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(
        images / 16,
        labels,
        batch_size=64,
        epochs=4,
        validation_split=0.2,
        verbose=0,
        initial_epoch=resume(model),
        callbacks=[TuneReportCheckpointCallback()],
    )


results = tune.Tuner(
    train,
    param_space={"units": tune.grid_search([32, 128]), "lr": tune.grid_search([1e-3, 1e-2])},
    tune_config=tune.TuneConfig(metric="val_accuracy", mode="max", seed=0),
).fit()
model = load_best_model(results)

results.to_csv("keras_grid.csv")
accuracy = results.get_best_result().metrics["val_accuracy"]
print(f"Best accuracy: {accuracy:.3f} with {model.count_params()} weights")
