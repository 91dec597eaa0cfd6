"""Prepares token sequences at import: each digit is 16 tokens, one for each block of 2 by 2 pixels."""

import torch
from digits import prepare_digits

VOCABULARY_SIZE = 17
_images, _labels = map(torch.as_tensor, prepare_digits())
_tokens = (torch.nn.functional.avg_pool2d(_images.view(-1, 8, 8), 2).flatten(1) * 16).long()
TRAIN_TOKENS, VALIDATION_TOKENS = _tokens[:1400], _tokens[1400:]
TRAIN_LABELS, VALIDATION_LABELS = _labels[:1400], _labels[1400:]
