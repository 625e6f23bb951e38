"""The Keras layers that saved models reference, and their TensorFlow kernels."""
