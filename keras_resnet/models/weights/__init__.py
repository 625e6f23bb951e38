"""Loads weights from the Hugging Face Hub, from files and from other models."""
