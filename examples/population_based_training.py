"""Population based training: poor models copy good ones and vary their settings, which gives a schedule."""

import tempfile

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import tuner as tune
from tuner.schedulers import PopulationBasedTraining


def train(config, data):
    x, x_val, y, y_val = map(torch.as_tensor, data)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    if checkpoint := tune.get_checkpoint():  # its own after a pause, or a better trial's
        model.load_state_dict(torch.load(f"{checkpoint.path}/model.pt"))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
    while True:
        for batch in torch.randperm(len(x)).split(config["batch_size"]):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        accuracy = (model(x_val).argmax(1) == y_val).float().mean()
        with tempfile.TemporaryDirectory() as directory:
            torch.save(model.state_dict(), f"{directory}/model.pt")
            tune.report(
                {"accuracy": accuracy, **config}, checkpoint=tune.Checkpoint.from_directory(directory)
            )


images, labels = load_digits(return_X_y=True)
data = train_test_split(images.astype("float32") / 16, labels, random_state=0)

scheduler = PopulationBasedTraining(
    time_attr="training_iteration",
    perturbation_interval=4,
    hyperparam_mutations={"lr": tune.loguniform(1e-2, 1), "batch_size": [16, 32, 64, 128]},
)
results = tune.Tuner(
    tune.with_parameters(train, data=data),
    tune_config=tune.TuneConfig(metric="accuracy", mode="max", scheduler=scheduler, num_samples=6, seed=0),
    run_config=tune.RunConfig(
        stop={"training_iteration": 20}, checkpoint_config=tune.CheckpointConfig(num_to_keep=1)
    ),
).fit()

print("Each trial's learning rate, by epoch:")
rates = results.history().pivot_table(index="training_iteration", columns="trial_id", values="lr")
print(rates.iloc[::4].round(3).to_string())
print(f"Best accuracy: {results.get_best_result().metrics['accuracy']:.3f}")
