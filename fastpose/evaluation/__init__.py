"""Scoring runs against labels. `fastpose.evaluate` is the way in."""
