"""Running networks and optimizers: executors, losses, metrics and kernels."""
