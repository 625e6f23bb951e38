"""Recipes, preprocessing settings and the table of pretrained weights. Nothing here imports Keras."""
