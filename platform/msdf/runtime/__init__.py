"""Everything that imports Ray, and a study's run from start to end."""
