"""Prepares scikit-learn's digits, which takes about half a second."""

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

_ANGLES = (-12, -8, -4, 4, 8, 12)


def prepare_digits():
    """Return the images, each averaged with its rotations, as rows of 64 floats; and their labels."""
    digits = load_digits()
    images = [
        np.mean([image, *(ndimage.rotate(image, angle, reshape=False, order=1) for angle in _ANGLES)], axis=0)
        for image in digits.images
    ]
    return np.reshape(images, (-1, 64)).astype("float32") / 16, digits.target
