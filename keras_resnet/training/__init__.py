"""The training loop, optimizer, schedule and distribution strategy. They are independent of model and task."""
