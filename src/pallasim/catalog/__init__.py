"""The catalogue of errors, one file an entry, and the search that finds an entry from pasted text.

Nothing here imports JAX or NumPy: `pallasim explain` has to start quickly.
"""

from pallasim.catalog.entry import Entry, entries, lookup
from pallasim.catalog.search import Match, explain, match

__all__ = ["Entry", "Match", "entries", "explain", "lookup", "match"]
