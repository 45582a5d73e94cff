"""The process that runs one copy of a script."""
