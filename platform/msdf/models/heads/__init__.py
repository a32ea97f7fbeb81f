"""The heads. To add one, write its module here, then its options class and its line of `BUILT_IN` in options.py."""
