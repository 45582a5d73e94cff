"""What a rank and its child processes get for `import mpi4py`."""

from raymx.script.horovod import alias

alias.add_mpi4py()
