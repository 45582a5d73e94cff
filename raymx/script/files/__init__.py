"""A script's files: those that it reads and writes on another node, and its logs through a restart."""
