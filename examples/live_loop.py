"""Feeds a depth recording to a stream one frame at a time, as a sensor would, and prints the latency.

python examples/live_loop.py runs/mine recordings/s1/walk --precision bfloat16
"""

import argparse
import time

import numpy as np

import fastpose
from fastpose.data import open_footage

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run")
parser.add_argument("recording", help="a folder of frames, .npy or .mat")
parser.add_argument("--frames", type=int, default=2000, help="how many to feed; the recording repeats")
parser.add_argument("--fps", type=float, help="wait for each frame as for a camera (default: no waiting)")
parser.add_argument("--device")
parser.add_argument("--precision", choices=("float32", "bfloat16"))
parser.add_argument("--lookahead", type=int, help="for a bidirectional model")
args = parser.parse_args()

footage = open_footage(args.recording)
frames = next(footage.frames.chunks(300))
estimator = fastpose.load(
    args.run,
    args.device,
    camera=footage.camera,
    region=footage.region,
    background=footage.background,
    precision=args.precision,
)
stream = estimator.stream(lookahead=args.lookahead)

latencies = np.empty(args.frames)
for index in range(args.frames):
    if args.fps:
        time.sleep(-time.perf_counter() % (1 / args.fps))
    start = time.perf_counter()
    poses = stream.step(frames[index % len(frames)])
    latencies[index] = time.perf_counter() - start

p50, p99 = 1000 * np.percentile(latencies, [50, 99])
print(f"frame to pose: p50 {p50:.2f} ms, p99 {p99:.2f} ms, {stream.lookahead} frames of look-ahead")
print(f"{poses.names[0]} was last at", *[f"{metres:.4f}" for metres in poses.joints[0]], f"m ({poses.axes})")
