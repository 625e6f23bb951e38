"""Export formats other than SavedModel. Each requires the package extra of the same name."""
