"""CurveSearch tunes a network: it pauses most configs after one epoch, and trains the best to the end."""

import pickle
import tempfile
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

import tuner as tune
from searchers import CurveSearch

EPOCH_COUNT = 27


def train(config):
    images, labels = load_digits(return_X_y=True)
    model = MLPClassifier(
        [config["width"]], alpha=config["decay"], learning_rate_init=config["lr"], batch_size=64
    )
    first_epoch = 0
    if checkpoint := tune.get_checkpoint():  # The trial was paused, and has now been promoted.
        model, first_epoch = pickle.loads(Path(checkpoint.path, "state.pkl").read_bytes())
    for epoch in range(first_epoch, EPOCH_COUNT):
        model.partial_fit(images[:1200] / 16, labels[:1200], classes=range(10))
        loss = log_loss(labels[1200:], model.predict_proba(images[1200:] / 16))
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "state.pkl").write_bytes(pickle.dumps((model, epoch + 1)))
            tune.report({"loss": loss}, checkpoint=tune.Checkpoint.from_directory(directory))


results = tune.Tuner(
    train,
    param_space={
        "lr": tune.loguniform(1e-5, 1e-1),
        "decay": tune.loguniform(1e-6, 1),
        "width": tune.lograndint(8, 256),
    },
    tune_config=tune.TuneConfig(
        metric="loss", mode="min", search_alg=CurveSearch(max_t=EPOCH_COUNT), num_samples=30
    ),
    run_config=tune.RunConfig(checkpoint_config=tune.CheckpointConfig(num_to_keep=1)),
).fit()

best = results.get_best_result()
trained_epochs = sum(result.metrics["training_iteration"] for result in results)
print(f"Best loss {best.metrics['loss']:.3f} with {best.config}")
print(f"Trained {trained_epochs} epochs instead of {len(results) * EPOCH_COUNT}")
