"""Fixtures for the image tests."""

import random

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _fixed_random_seed():
    """Overrides the top-level fixture to leave TensorFlow's seed unchanged, since decoding has no random ops.

    Setting that seed clears the kernel cache, after which each decoding graph takes a second to optimize again.
    """
    random.seed(0)
    np.random.seed(0)
