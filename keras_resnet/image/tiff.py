"""Constants of the TIFF format, which EXIF also uses, and the Python parser of the EXIF orientation.

`graph_ifd.py` parses the same structure with TensorFlow ops.
"""

import struct
from typing import Any

TAG_WIDTH = 256
TAG_HEIGHT = 257
TAG_BITS_PER_SAMPLE = 258
TAG_COMPRESSION = 259
TAG_PHOTOMETRIC = 262
TAG_STRIP_OFFSETS = 273
TAG_ORIENTATION = 274
TAG_SAMPLES_PER_PIXEL = 277
TAG_ROWS_PER_STRIP = 278
TAG_STRIP_BYTE_COUNTS = 279
TAG_PLANAR_CONFIG = 284
TAG_EXTRA_SAMPLES = 338
TAG_SAMPLE_FORMAT = 339

COMPRESSION_NONE = 1
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, CMYK = 0, 1, 2, 5  # photometric interpretations
PLANAR_CONTIGUOUS, PLANAR_SEPARATE = 1, 2
ALPHA_PREMULTIPLIED, ALPHA_UNASSOCIATED = 1, 2
SAMPLE_UINT, SAMPLE_INT, SAMPLE_FLOAT = 1, 2, 3
MIN_TRANSPOSED_ORIENTATION = 5  # orientations 5 to 8 swap the height and the width

BYTE_ORDER_BY_SIGNATURE = {b"II*\0": "<", b"MM\0*": ">"}
BIGTIFF_SIGNATURES = (b"II+\0", b"MM\0+")
ENTRY_BYTES = 12  # a directory entry: tag (2), field type (2), value count (4), values or their offset (4)
FIELD_TYPE_LONG = 4  # uint32; any other field type is read as uint16
MAX_ENTRY_COUNT = 128  # later entries are ignored
EXIF_PREFIX = b"Exif\0\0"
MAX_EXIF_BYTES = 2**17


def sanitize_orientation(value: Any) -> int:
    """Returns `value` if it is an EXIF orientation (1 to 8), and otherwise 1 (upright)."""
    return int(value) if value in range(1, 9) else 1


def parse_exif_orientation(exif: bytes) -> int:
    """Returns the orientation in an EXIF block, or 1 if it is missing or corrupt.

    Pillow's parser reads every tag, which would double the time to index a dataset.
    """
    exif = exif.removeprefix(EXIF_PREFIX)
    byte_order = BYTE_ORDER_BY_SIGNATURE.get(exif[:4])
    if not byte_order:
        return 1

    def read_uint(type_code: str, offset: int) -> int:
        return struct.unpack_from(byte_order + type_code, exif, offset)[0]

    try:
        directory_offset = read_uint("I", 4)
        for index in range(min(read_uint("H", directory_offset), MAX_ENTRY_COUNT)):
            entry_offset = directory_offset + 2 + ENTRY_BYTES * index
            if read_uint("H", entry_offset) == TAG_ORIENTATION:
                is_long = read_uint("H", entry_offset + 2) == FIELD_TYPE_LONG
                return sanitize_orientation(read_uint("I" if is_long else "H", entry_offset + 8))
    except struct.error:
        pass
    return 1
