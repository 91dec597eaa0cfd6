"""A PyTorch project as people lay it out: imports at the top, a data module and a model module."""

import data
import torch
from model import Classifier
from peer import run_grid, tune

GRID = {"width": [16, 32, 64, 128], "lr": [1e-3, 3e-3, 1e-2], "batch_size": [64, 128]}


def train(config):
    model = Classifier(config["width"])
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for _ in range(20):
        for batch in torch.randperm(len(data.TRAIN_IMAGES)).split(config["batch_size"]):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                model(data.TRAIN_IMAGES[batch]), data.TRAIN_LABELS[batch]
            ).backward()
            optimizer.step()
        predictions = model(data.VALIDATION_IMAGES).argmax(1)
        tune.report({"accuracy": (predictions == data.VALIDATION_LABELS).float().mean().item()})


if __name__ == "__main__":
    run_grid(train, GRID)
