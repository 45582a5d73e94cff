"""The launcher's side of a script's run."""
