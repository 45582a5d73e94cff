"""What a rank's child process gets for `import horovod`."""

from raymx.script.horovod import alias

alias.add_horovod()
