"""A Lightning search that can be interrupted. Run it again, and each trial resumes from its last epoch."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tuner as tune
from tuner.integration.lightning import TuneReportCheckpointCallback, checkpoint_path, load_best_model


class Classifier(lightning.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.net(x), y)

    def validation_step(self, batch):
        x, y = batch
        self.log("accuracy", (self.net(x).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def train(config):
    images, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
    train_loader = DataLoader(TensorDataset(x[400:], y[400:]), batch_size=64, shuffle=True)
    val_loader = DataLoader(TensorDataset(x[:400], y[:400]), batch_size=400)
    trainer = lightning.Trainer(
        max_epochs=8,
        callbacks=[TuneReportCheckpointCallback()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(Classifier(**config), train_loader, val_loader, ckpt_path=checkpoint_path())


results = tune.Tuner(
    train,
    param_space={"width": tune.grid_search([32, 128]), "lr": tune.grid_search([1e-3, 1e-2])},
    tune_config=tune.TuneConfig(metric="accuracy", mode="max", seed=0),
    run_config=tune.RunConfig(
        name="lightning_digits", resume=True, checkpoint_config=tune.CheckpointConfig(num_to_keep=1)
    ),
).fit()

best = results.get_best_result()
model = load_best_model(results)
print(f"Best accuracy: {best.metrics['accuracy']:.3f} with {dict(model.hparams)}")
