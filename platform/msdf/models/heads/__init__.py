"""One file per built-in head."""
