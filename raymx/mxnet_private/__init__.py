"""What rests on MXNet's private names, its C API or its process-wide state."""

from raymx.mxnet_private import pickling  # noqa: F401  Whoever uses MXNet may ship its objects.
