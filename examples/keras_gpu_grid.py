"""A Keras grid search in which the tasks use one GPU in turn, with no sleep between them.

Each task runs in a fresh process, and the next starts once the GPU's memory is free.
On a machine without a GPU the same search runs on the CPUs.

    KERAS_BACKEND=torch python examples/keras_gpu_grid.py
"""

import itertools

from sklearn.datasets import load_digits

import runtime as ray

ray.init()
has_gpu = "GPU" in ray.cluster_resources()


@ray.remote(num_gpus=int(has_gpu), max_calls=1)
def evaluate(images, labels, units, learning_rate):
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(units, "relu"), keras.layers.Dense(10, "softmax")]
    )
    model.compile(
        keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    history = model.fit(images, labels, batch_size=64, epochs=3, validation_split=0.2, verbose=0)
    return history.history["val_accuracy"][-1]


digits = load_digits()
images, labels = ray.put(digits.data / 16), ray.put(digits.target)
grid = list(itertools.product([32, 128], [1e-3, 1e-2]))
accuracies = ray.get([evaluate.remote(images, labels, *point) for point in grid])

for accuracy, (units, learning_rate) in sorted(zip(accuracies, grid, strict=True), reverse=True):
    print(f"units={units:<4} learning_rate={learning_rate:<6} accuracy={accuracy:.3f}")
