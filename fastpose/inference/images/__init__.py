"""Trained image models: their runs, and estimating poses with them."""
