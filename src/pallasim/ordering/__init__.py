"""Analyses a log for faults of order and of synchronisation. It never sees a value, and nothing here knows a chip."""
