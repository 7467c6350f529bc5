"""Growing the regression forest: trees that tell body parts apart, then each leaf's votes by mean shift."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fastpose.models import forest
from fastpose.runtime.extras import require
from fastpose.training.depth_stages import augmentation
from fastpose.training.examples import Examples
from fastpose.training.recipe import Recipe

_PROBES = 256
_PROBES_PER_SPLIT = 24
_PROBE_REACH = 0.3  # standard deviation of a probe's distance from its pixel, in metres
_PIXELS_PER_FRAME = 12
_LEAST_LEAF = 16
_OFFSETS_PER_LEAF = 24
_BANDWIDTHS = (0.1,) * 4


def grow_forest(examples: Examples, recipe: Recipe, started: float, progress: bool) -> forest.Forest:
    """Under a time budget, trees stop being added when the next would not finish in it."""
    examples.decode()  # once, before the threads start
    crop, rng = examples.crop, np.random.default_rng(recipe.seed)
    probes = rng.normal(0, _PROBE_REACH, (_PROBES, 2, 2)) * np.divide(crop.shape, crop.size)
    probes[::2, 0] = 0  # half of the features compare a probe with the pixel itself
    steps = torch.from_numpy(probes.round()).long()
    trees: list[dict[str, Tensor]] = []
    workers = torch.get_num_threads()
    with (
        ThreadPoolExecutor(workers) as pool,
        tqdm(desc="trees", total=recipe.trees, disable=not progress) as bar,
    ):
        for first in range(0, recipe.trees, workers):
            begun, seeds = time.monotonic(), range(first, min(first + workers, recipe.trees))
            trees += pool.map(lambda seed: _grow_tree(examples, recipe, steps, seed), seeds)
            bar.update(len(seeds))
            if recipe.minutes and 2 * time.monotonic() - begun - started > 60 * recipe.minutes:
                break
    roots, nodes, leaves = [], 0, 0
    for tree in trees:
        roots.append(nodes)
        tree["branches"] += nodes
        tree["leaf"] += leaves
        nodes, leaves = nodes + len(tree["leaf"]), leaves + len(tree["votes"])
    tables = {name: torch.cat([tree[name] for tree in trees]) for name in trees[0]}
    return forest.Forest({**tables, "probes": steps, "roots": torch.tensor(roots)}, crop)


def _sample(
    examples: Examples, recipe: Recipe, probes: Tensor, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Features (P, F) of random pixels, and their (P, J, 3) offsets to the joints, NaN where there is no label."""
    frames = examples.shuffled_frames(rng, recipe.tree_frames)
    features, offsets = [], []
    for start in range(0, len(frames), 32):
        batch = examples.cropped.batch(frames[start : start + 32], augmentation(recipe))
        crops, joints = batch.images[:, 0], torch.where(batch.mask[..., None], batch.targets, torch.nan)
        phases = torch.from_numpy(rng.random((len(crops), _PIXELS_PER_FRAME), np.float32))
        pixels = forest.spread_pixels(crops, _PIXELS_PER_FRAME, phases)
        features.append(forest.depth_differences(crops, pixels, probes).flatten(0, 1))
        offsets.append(
            (joints - forest.pixel_offsets(crops, pixels, examples.crop)[:, :, None]).flatten(0, 1)
        )
    return torch.cat(features), torch.cat(offsets)


def _grow_tree(examples: Examples, recipe: Recipe, probes: Tensor, index: int) -> dict[str, Tensor]:
    rng = np.random.default_rng([recipe.seed, index])
    features, offsets = _sample(examples, recipe, probes, rng)
    parts = offsets.norm(dim=-1).nan_to_num(torch.inf).argmin(1)
    classifier = require("sklearn.tree", "forest").DecisionTreeClassifier(
        max_depth=forest.MAX_DEPTH,
        min_samples_leaf=_LEAST_LEAF,
        max_features=_PROBES_PER_SPLIT,
        random_state=int(rng.integers(2**31)),
    )
    tree = classifier.fit(np.asfortranarray(features.numpy()), parts.numpy()).tree_
    is_leaf = tree.children_left < 0
    leaf = np.cumsum(is_leaf) - 1
    branches = np.where(is_leaf, np.arange(len(is_leaf)), [tree.children_left, tree.children_right]).T
    votes, weights = _leaf_votes(offsets, leaf[classifier.apply(features.numpy())], rng)
    tables = {
        "feature": tree.feature.clip(0),
        "threshold": tree.threshold.astype(np.float32),
        "branches": branches,
    }
    return {name: torch.tensor(table) for name, table in {**tables, "leaf": leaf}.items()} | {
        "votes": votes.half(),
        "weights": weights,
    }


def _leaf_votes(offsets: Tensor, leaves: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """The heaviest distinct modes of the offsets that reach each leaf, and the share of them in each."""
    counts = np.bincount(leaves)
    order = np.lexsort((rng.random(len(leaves)), leaves))
    members = order[(np.cumsum(counts) - counts)[:, None] + np.arange(_OFFSETS_PER_LEAF) % counts[:, None]]
    votes, weights = [], []
    for rows in torch.from_numpy(members).split(64):
        points = offsets[rows].transpose(1, 2)
        known = points.isfinite().all(-1) / _OFFSETS_PER_LEAF
        points = points.nan_to_num(0)
        modes, mass = forest.mean_shift(points, known, points[:, :, : _OFFSETS_PER_LEAF // 3], _BANDWIDTHS)
        for _ in range(forest.VOTES_PER_LEAF):
            heaviest, at = mass.max(-1, keepdim=True)
            mode = modes.take_along_dim(at[..., None], 2)
            mass = mass * ((modes - mode).norm(dim=-1) > _BANDWIDTHS[-1])
            votes.append(mode)
            weights.append(heaviest)
    each = forest.VOTES_PER_LEAF
    return (
        torch.cat([torch.cat(votes[rank::each]) for rank in range(each)], 2),
        torch.cat([torch.cat(weights[rank::each]) for rank in range(each)], 2),
    )
