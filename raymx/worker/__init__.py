"""What a Trainer's worker does. It knows nothing of Ray, so local mode runs the very same classes."""
