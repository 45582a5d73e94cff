"""The driver's side of a Trainer's steps: sending them out, committing them, and recovering them after a failure."""
