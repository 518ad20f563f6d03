"""Memory, threads and synchronisation with every check built in. Nothing here knows a chip."""
