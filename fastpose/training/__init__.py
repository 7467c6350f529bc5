"""Training pose models. `fastpose.train` is the way in."""
