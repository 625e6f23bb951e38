"""The entry points behind the public functions and the commands: train, evaluate, predict, export and others."""
