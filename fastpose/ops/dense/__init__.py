"""A wide fully connected layer on our own matrix product."""
