"""The tasks. Each is a package that implements `base.Task` and is listed in `registry.TASK_PACKAGES`."""
