"""The live loop on an exported depth model. `Tracker` needs only NumPy, ONNX Runtime and the file's metadata.

fastpose export runs/mine --out mine.onnx
python examples/live_loop_onnx.py mine.onnx recordings/s1/walk
"""

import argparse
import json
import os
import time
from collections import deque

# Both count only before the imports.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or it reports to its makers
os.environ.setdefault(
    "OPENBLAS_NUM_THREADS", "1"
)  # or NumPy's idle threads fight ONNX Runtime's for the cores

import numpy as np
import onnxruntime

DIRECTIONS = {"right": (1, 0, 0), "down": (0, 1, 0), "forward": (0, 0, 1)}
DIRECTIONS |= {"left": (-1, 0, 0), "up": (0, -1, 0), "back": (0, 0, -1)}


def shares(middle, span, cells, pixels):
    """Along one axis: the pixels under a grid `span` pixels wide, and (cells, those pixels) each one's share."""
    centres = middle + 0.5 + ((np.arange(cells)[:, None] + 0.5) / cells - 0.5) * span
    width = max(abs(span) / cells, 1)
    under = slice(max(0, int(centres.min() - width)), min(pixels, int(centres.max() + width) + 1))
    edges = np.arange(under.start, under.stop)
    overlap = np.minimum(centres + width / 2, edges + 1) - np.maximum(centres - width / 2, edges)
    return under, (overlap.clip(0) / width).astype(np.float32)


class Tracker:
    """`camera` and `region` are dicts like those in the metadata, which they replace."""

    def __init__(self, path, camera=None, region=None, threads=0):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.about = about = json.loads(self.session.get_modelmeta().custom_metadata_map["fastpose"])
        if "camera" not in about or (about["bidirectional"] and "states" not in about["state"]):
            raise ValueError(f"{path}: this loop takes the export of a depth model, made without --clips")
        self.camera, self.crop = camera or about["camera"], about["crop"]
        self.region = region or about["region"] or {"near": 0, "far": 65}
        self.outputs = [output.name for output in self.session.get_outputs()]
        shapes = {entry.name: entry.shape for entry in self.session.get_inputs()}
        self.state = {
            name: np.zeros([1 if size == "cameras" else size for size in shapes[name]], np.float32)
            for name in about["state"]
        }
        self.centres = deque(maxlen=about["lookahead"] + 1)

    def person(self, frame):
        """The frame's millimetres, with zeros outside the region."""
        if frame.shape != (self.camera["height"], self.camera["width"]):
            raise ValueError(f"the frame's shape is {frame.shape}: give the camera that recorded it")
        left, top, right, bottom = self.region.get("box", (0, 0, *frame.shape[::-1]))
        inside = frame[top:bottom, left:right]
        near, far = round(1000 * self.region["near"]), round(1000 * self.region["far"])
        depth = np.zeros(frame.shape, np.float32)
        depth[top:bottom, left:right] = inside * ((inside >= near) & (inside <= far))
        return depth

    def cut(self, depth):
        """The crop and its centre in metres, or None if nobody is there."""
        camera, crop, reach = self.camera, self.crop, 1000 * self.crop["reach"]
        # The median only selects pixels. This is how fastpose finds it: on a sparse grid, to 16 mm.
        stride = max(1, depth.shape[1] // 80)
        sample = np.sort(depth[::stride, ::stride], axis=None)
        if not len(sample := sample[sample > 0]):
            return None
        median = sample[(len(sample) - 1) // 2] // 16 * 16 + 8
        body = np.flatnonzero((depth > 0) & (np.abs(depth - median) <= reach))
        v, u = (index.mean() for index in np.divmod(body, depth.shape[1]))
        z = depth.ravel()[body].mean(dtype=np.float64)
        area = len(body) * (z / 1000) ** 2 / (camera["fx"] * camera["fy"])
        if area < crop["min_area"]:
            return None
        if area > (crop["max_area"] or np.inf):
            raise ValueError(f"the frame shows {area:.1f} square metres of surface: remove the room")

        (height, width), (rows, columns) = crop["size"], crop["shape"]
        width *= -1 if camera["mirrored"] else 1
        down, by_row = shares(v, 1000 * height * camera["fy"] / z, rows, depth.shape[0])
        across, by_column = shares(u, 1000 * width * camera["fx"] / z, columns, depth.shape[1])
        box = depth[down, across]
        values = 1 + (np.float32(z) - box) / np.float32(reach)
        counted = (box > 0) & (values >= 0) & (values <= 2)
        cover, total = by_row @ np.stack([counted, counted * values]) @ by_column.T
        centre = (
            np.array([(u - camera["cx"]) / camera["fx"], (v - camera["cy"]) / camera["fy"], 1]) * z / 1000
        )
        return np.where(cover > 0.24, total / np.maximum(cover, 0.24), 0), centre

    def step(self, frame):
        """(H, W) whole millimetres to (J, 3) metres, for the frame with a person `lookahead` such frames ago.

        None if nobody is in this frame, or if there is no such earlier one yet.
        """
        if (found := self.cut(self.person(frame))) is None:
            return None
        crop, centre = found
        values = self.session.run(self.outputs, {"crops": crop[None, None], **self.state})
        outputs = dict(zip(self.outputs, values, strict=True))
        self.state = {name: outputs[f"next_{name}"] for name in self.state}
        self.centres.append(centre)
        if len(self.centres) < self.centres.maxlen:
            return None
        centre = self.centres[0]
        joints = centre + outputs["offsets"][0, 0] * (-1 if self.camera["mirrored"] else 1, 1, 1)
        joints[:, :2] *= joints[:, 2:] / centre[2]
        return joints @ np.array([DIRECTIONS[word] for word in self.camera["axes"].split()]).T


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("recording", help="a folder of frames, .npy or .mat")
    parser.add_argument("--frames", type=int, default=2000, help="how many to feed; the recording repeats")
    parser.add_argument("--fps", type=float, help="wait for each frame as for a camera (default: no waiting)")
    parser.add_argument("--threads", type=int, default=0, help="default: ONNX Runtime's choice")
    args = parser.parse_args()

    # fastpose only stands in for the sensor, and for whatever removes a known background.
    from fastpose import data

    footage = data.open_footage(args.recording)
    camera = footage.camera and footage.camera.to_dict()
    tracker = Tracker(args.model, camera, footage.region and footage.region.to_dict(), args.threads)
    room = data.Room(data.Camera.from_dict(tracker.camera), background=footage.background)
    frames = room.remove(next(footage.frames.chunks(300)))

    latencies = np.empty(args.frames)
    for index in range(args.frames):
        if args.fps:
            time.sleep(-time.perf_counter() % (1 / args.fps))
        start = time.perf_counter()
        joints = tracker.step(frames[index % len(frames)])
        latencies[index] = time.perf_counter() - start

    p50, p99 = 1000 * np.percentile(latencies, [50, 99])
    print(
        f"frame to pose: p50 {p50:.2f} ms, p99 {p99:.2f} ms, {tracker.about['lookahead']} frames of look-ahead"
    )
    if joints is not None:
        name, place = tracker.about["skeleton"]["joints"][0], [f"{metres:.4f}" for metres in joints[0]]
        print(f"{name} was last at", *place, f"m ({tracker.camera['axes']})")


if __name__ == "__main__":
    main()
