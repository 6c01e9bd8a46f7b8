"""Files, progress bars and optional libraries, for every layer above the mathematics."""
