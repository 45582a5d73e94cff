"""Gluon Blocks."""
