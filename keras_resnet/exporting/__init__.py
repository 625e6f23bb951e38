"""Verified model exports: SavedModels for TF Serving, and ONNX, LiteRT and OpenVINO files."""
