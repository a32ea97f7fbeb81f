"""One trial: batches, step, evaluation, checkpoint."""
