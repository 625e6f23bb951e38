"""The TIFFs that an RGB model's export rejects, since it would otherwise drop some of their bands."""

import numpy as np
import pytest
from image_samples import encode_tiff

from keras_resnet.image.graph_decode import get_rejection_reason

PAGES = np.ones((3, 8, 10), np.uint16)


@pytest.mark.parametrize("band_count", [2, 4, 13])
def test_rejection_states_both_band_counts(band_count):
    options = {"photometric": "minisblack", "planarconfig": "contig", "extrasamples": [0] * (band_count - 1)}
    reason = get_rejection_reason(encode_tiff(np.ones((8, 10, band_count), np.uint8), **options))
    assert reason == f"refused: a TIFF of {band_count} bands, but the model takes 1 or 3 bands"


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}], ids=["imagej", "ome", "tifffile"])
@pytest.mark.parametrize(("axes", "is_rejected"), [("CYX", True), ("TYX", False)])
def test_pages_are_rejected_if_they_are_channels(options, axes, is_rejected):
    data = encode_tiff(PAGES, photometric="minisblack", metadata={"axes": axes}, **options)
    assert (b"separate pages" in get_rejection_reason(data).numpy()) == is_rejected


def test_three_pages_without_axis_names_are_channels():
    assert b"separate pages" in get_rejection_reason(encode_tiff(PAGES, photometric="minisblack")).numpy()


def test_single_channel_page_is_accepted():
    assert (
        get_rejection_reason(encode_tiff(PAGES[:1], photometric="minisblack", metadata={"axes": "CYX"})) == ""
    )
