# Serves the models in models.config. From this directory: docker compose up
services:
  serving:
    image: tensorflow/serving:2.22.0
    environment:
      - TF_ENABLE_ONEDNN_OPTS # passed on from the shell if it is set; see docs/devices.md
    ports:
      # The server has no authentication, so it listens on localhost only.
      - "127.0.0.1:8500:8500" # gRPC
      - "127.0.0.1:8501:8501" # REST
    volumes:
      - .:/models:ro
    command:
      - --model_config_file=/models/models.config
      - --enable_batching
      - --batching_parameters_file=/models/batching.config
