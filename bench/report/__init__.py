"""Turns the JSON of `pytest bench` into tables and a chart. It needs neither torch nor fastpose."""
