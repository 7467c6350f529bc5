"""Photographs and video with 2D joints: reading, cropping and augmenting them."""
