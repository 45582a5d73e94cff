"""Symbols and `sym_gen`s."""
