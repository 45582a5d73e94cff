"""Whether a batch may be cut into slices, read from the operators that a pass calls."""
