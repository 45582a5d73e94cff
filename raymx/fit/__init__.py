"""One call of `fit`: its epochs, callbacks, checkpoints and signals."""
