"""A saved model as a folder for other runtimes. Start at `folder.export`."""
