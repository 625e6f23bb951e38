"""Errors, logging, files, caching and other helpers that any package may import."""
