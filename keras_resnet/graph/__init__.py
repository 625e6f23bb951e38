"""Inspection and execution of the graph of any functional Keras model."""
