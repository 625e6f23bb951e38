"""The model families, the registry of named architectures, and model loading."""
