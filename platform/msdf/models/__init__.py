"""The encoder and the heads."""
