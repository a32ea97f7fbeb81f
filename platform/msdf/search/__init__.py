"""What to run next, and the record of what has run."""
