"""Takes a study from its plan to its results, through every other part."""
