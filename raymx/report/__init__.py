"""Telling people about a run: log lines, a progress bar, the journal of events, and the report."""
