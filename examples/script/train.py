"""A training script that does not import nestune."""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--width", type=int, default=32)
args = parser.parse_args()

images, labels = load_digits(return_X_y=True)
x, x_val, y, y_val = train_test_split(images / 16, labels, random_state=0)
model = MLPClassifier([args.width], learning_rate_init=args.lr, batch_size=64, random_state=0)
for epoch in range(16):
    model.partial_fit(x, y, classes=range(10))
    print(f"epoch {epoch}: loss={model.loss_:.4f} val_acc={model.score(x_val, y_val):.4f}")
