"""Depth recordings: reading, cropping, augmenting, batching and drawing them. `rendering` makes new ones."""

from fastpose.data.augment import Augmentation, mirror_points
from fastpose.data.batches import Batch, CroppedSet
from fastpose.data.camera import KINECT_CAMERA, Camera
from fastpose.data.crop import Crop
from fastpose.data.depth import to_millimetres
from fastpose.data.drawing import contact_sheet, draw_depth, draw_skeleton
from fastpose.data.errors import DataError
from fastpose.data.opening import Footage, as_background, as_camera, open_data_set, open_footage
from fastpose.data.recording import DataSet, Frames, Recording
from fastpose.data.room import Region, Room
from fastpose.data.skeleton import SKELETONS, Skeleton
from fastpose.data.windows import persistent_batches, shuffled_batches, windows

open = open_data_set

__all__ = [
    "KINECT_CAMERA",
    "SKELETONS",
    "Augmentation",
    "Batch",
    "Camera",
    "Crop",
    "CroppedSet",
    "DataError",
    "DataSet",
    "Footage",
    "Frames",
    "Recording",
    "Region",
    "Room",
    "Skeleton",
    "as_background",
    "as_camera",
    "contact_sheet",
    "draw_depth",
    "draw_skeleton",
    "mirror_points",
    "open",
    "open_footage",
    "persistent_batches",
    "shuffled_batches",
    "to_millimetres",
    "windows",
]
