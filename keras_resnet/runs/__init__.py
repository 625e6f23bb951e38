"""The steps of `train` around the training loop: configuration, run metadata and final evaluation."""
