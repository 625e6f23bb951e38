"""The `keras-resnet` command line. TensorFlow is loaded only by the commands that need it."""
