"""Statistics, plots and the report."""
