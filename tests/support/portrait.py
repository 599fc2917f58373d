"""An ordinary portrait, in which NudeNet detects a face."""

import numpy as np
from matplotlib import cbook
from PIL import Image


def load_portrait():
    return np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB"))
