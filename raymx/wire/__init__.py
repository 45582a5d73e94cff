"""Sockets and shared memory: how messages and arrays get from one member to another."""
