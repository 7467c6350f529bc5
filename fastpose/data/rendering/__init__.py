"""Synthetic depth video with exact labels."""

from fastpose.data.rendering.actions import IN_BED, STANDING
from fastpose.data.rendering.filming import Sensor
from fastpose.data.rendering.production import CAMERA, render
from fastpose.data.rendering.scene import Scene

__all__ = ["CAMERA", "IN_BED", "STANDING", "Scene", "Sensor", "render"]
