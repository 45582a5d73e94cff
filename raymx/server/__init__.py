"""What a parameter server does. It knows nothing of Ray, so local mode runs the very same classes."""
