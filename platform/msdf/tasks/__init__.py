"""Each kind of target, such as one class for a text, is a `Task` in a file of its own. Start at task.py."""
