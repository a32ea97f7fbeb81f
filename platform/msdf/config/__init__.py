"""A job's schema, and how files and overrides become one. Imports nothing heavy, so mistakes are told at once."""
