"""Heat-map targets, loss and decoding."""
