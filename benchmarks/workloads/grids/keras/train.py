"""One hidden layer on scikit-learn's digits, on the backend KERAS_BACKEND, with the imports inside the trainable."""

from peer import run_grid, tune

GRID = {"width": [16, 32, 64, 128], "lr": [1e-3, 3e-3, 1e-2], "batch_size": [64, 128]}


def train(config):
    import keras
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    layers = [keras.layers.Dense(config["width"], "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(
        keras.optimizers.Adam(config["lr"]), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: tune.report({"accuracy": logs["val_accuracy"]})
    )
    images = images.astype("float32") / 16
    model.fit(
        images, labels, config["batch_size"], epochs=5, validation_split=0.2, verbose=0, callbacks=[callback]
    )


if __name__ == "__main__":
    run_grid(train, GRID)
