"""A small BERT from transformers, built from a config, in the ordinary layout."""

import data
import torch
from model import build_model
from peer import run_grid, tune

GRID = {"width": [16, 24, 32, 48], "lr": [1e-3, 3e-3, 1e-2], "batch_size": [64, 128]}


def train(config):
    model = build_model(data.VOCABULARY_SIZE, config["width"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    for _ in range(3):
        model.train()
        for batch in torch.randperm(len(data.TRAIN_TOKENS)).split(config["batch_size"]):
            optimizer.zero_grad()
            model(data.TRAIN_TOKENS[batch], labels=data.TRAIN_LABELS[batch]).loss.backward()
            optimizer.step()
        with torch.no_grad():
            predictions = model.eval()(data.VALIDATION_TOKENS).logits.argmax(1)
        tune.report({"accuracy": (predictions == data.VALIDATION_LABELS).float().mean().item()})


if __name__ == "__main__":
    run_grid(train, GRID)
