"""Each trial trains one model in two processes, with DistributedDataParallel."""

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import tuner as tune

images, labels = load_digits(return_X_y=True)
x, y = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)


def train(config):
    distributed.init_process_group("gloo")  # "nccl" on GPUs
    shard = torch.arange(distributed.get_rank(), 1400, distributed.get_world_size())
    model = nn.parallel.DistributedDataParallel(nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    for _ in range(5):
        for batch in shard.split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        tune.report({"accuracy": (model.module(x[1400:]).argmax(1) == y[1400:]).float().mean()})
    distributed.destroy_process_group()


results = tune.Tuner(
    tune.make_distributed(train, num_processes=2),
    param_space={"lr": tune.grid_search([0.1, 1.0])},
    tune_config=tune.TuneConfig(metric="accuracy", mode="max", seed=0),
).fit()

print(f"Best accuracy: {results.get_best_result().metrics['accuracy']:.3f}")
