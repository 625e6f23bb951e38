"""Errors for data that cannot be found."""

import pytest
from data_helpers import open_train_val_splits

from keras_resnet import InputError


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("tfds:imagenet2012", r"ILSVRC2012_img_train.tar.*downloads/manual"),
        ("tfds:cifar1O", "no dataset"),
        ("missing_directory", "does not exist"),
    ],
)
def test_missing_data_is_reported(data, message):
    with pytest.raises(InputError, match=message):
        open_train_val_splits(data)
