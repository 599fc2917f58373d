"""Directories of images, as another generator writes them."""

import numpy as np
import pandas as pd
from PIL import Image


def make_image(seed, size=(40, 40)):
    """Return a smooth random image."""
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_image_directory(directory, rows, images):
    directory.mkdir()
    for row, image in zip(rows, images, strict=True):
        image.save(directory / row["file_name"])
    pd.DataFrame(rows).to_csv(directory / "metadata.csv", index=False)
    return directory
