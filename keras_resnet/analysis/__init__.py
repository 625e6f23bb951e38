"""Analysis of models and features: Grad-CAM, activation statistics, linear probes and label noise."""
