"""One hidden layer on scikit-learn's digits, with the imports inside the trainable."""

from peer import run_grid, tune

GRID = {"width": [16, 32, 64, 128], "lr": [1e-3, 3e-3, 1e-2], "batch_size": [64, 128]}


def train(config):
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    model = nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=config["lr"])
    for _ in range(20):
        for batch in torch.randperm(1400).split(config["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        tune.report({"accuracy": (model(images[1400:]).argmax(1) == labels[1400:]).float().mean().item()})


if __name__ == "__main__":
    run_grid(train, GRID)
