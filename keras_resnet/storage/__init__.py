"""The directory layouts of training runs and SavedModel exports."""
