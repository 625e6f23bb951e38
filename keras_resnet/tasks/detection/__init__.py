"""Object detection: Faster R-CNN training, and evaluation, prediction and export of any detector."""
