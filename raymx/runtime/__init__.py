"""What every kind of run shares: its members, their failures, its waits and its signals."""
