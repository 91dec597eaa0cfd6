"""Prepares the arrays at import."""

from digits import prepare_digits

IMAGES, LABELS = prepare_digits()
