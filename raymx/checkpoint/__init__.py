"""Checkpoints: their format, the folder that holds them, and writing them in the background."""
