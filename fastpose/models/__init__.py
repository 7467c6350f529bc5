"""The pose models."""
