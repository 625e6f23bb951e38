"""Regression: one or more numeric targets per image, in their original units."""
