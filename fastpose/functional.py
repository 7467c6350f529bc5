"""The kernels as functions."""

from fastpose.ops.conv_pool.function import conv_relu_pool

__all__ = ["conv_relu_pool"]
