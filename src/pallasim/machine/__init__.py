"""Executes a launch: its memory, its threads and the log of what they do. Nothing here knows a chip."""
