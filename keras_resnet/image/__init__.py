"""Image inspection and decoding, with Pillow and with TensorFlow ops."""
