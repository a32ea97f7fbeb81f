"""Files and hub sets, to checked splits, to token arrays."""
