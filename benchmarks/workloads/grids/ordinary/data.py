"""Prepares the tensors at import."""

import torch
from digits import prepare_digits

_images, _labels = map(torch.as_tensor, prepare_digits())
TRAIN_IMAGES, VALIDATION_IMAGES = _images[:1400], _images[1400:]
TRAIN_LABELS, VALIDATION_LABELS = _labels[:1400], _labels[1400:]
