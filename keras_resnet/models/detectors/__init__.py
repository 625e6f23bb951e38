"""Faster R-CNN, DETR and their box operations."""
