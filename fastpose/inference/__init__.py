"""Trained runs: reading them, and estimating poses with them."""
