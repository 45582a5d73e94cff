"""Training state as plain values: snapshots, and nested state as JSON and arrays."""
