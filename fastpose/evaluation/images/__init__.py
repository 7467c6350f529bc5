"""Scoring image models against labels."""
