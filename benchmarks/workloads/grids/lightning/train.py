"""A Lightning project in the ordinary layout."""

import data
import lightning
from model import Classifier
from peer import run_grid, tune
from torch.utils.data import DataLoader, TensorDataset

GRID = {"width": [16, 32, 64, 128], "lr": [1e-3, 3e-3, 1e-2], "batch_size": [64, 128]}


class ReportAccuracy(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        tune.report({"accuracy": trainer.callback_metrics["accuracy"].item()})


def train(config):
    trainer = lightning.Trainer(
        max_epochs=5,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ReportAccuracy()],
    )
    trainer.fit(
        Classifier(config["width"], config["lr"]),
        DataLoader(TensorDataset(data.TRAIN_IMAGES, data.TRAIN_LABELS), config["batch_size"], shuffle=True),
        DataLoader(TensorDataset(data.VALIDATION_IMAGES, data.VALIDATION_LABELS), 512),
    )


if __name__ == "__main__":
    run_grid(train, GRID)
