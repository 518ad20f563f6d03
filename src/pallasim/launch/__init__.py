"""Takes one launch from its inputs to its outputs and findings."""
