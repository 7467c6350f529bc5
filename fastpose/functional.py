"""The kernels as functions."""
