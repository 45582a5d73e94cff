"""`resumable` and `shard` as they run in a script's process."""
