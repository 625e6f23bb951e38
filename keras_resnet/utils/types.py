"""Type aliases for the Keras and TensorFlow types that have no annotations."""

from typing import Any

type Tensor = Any
type Dataset = Any
