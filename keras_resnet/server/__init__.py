"""An HTTP server with TF Serving's REST API for one export, run by `keras-resnet serve`."""
