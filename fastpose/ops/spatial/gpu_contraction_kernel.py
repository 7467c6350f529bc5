"""The Triton kernel of gpu_contraction.py."""

# Triton reads annotations as the types of a kernel's arguments.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from fastpose.ops.spatial.gpu_plan import Piece


@triton.jit
def _parts(pairs):
    return tl.split(tl.reshape(pairs, (pairs.shape[0], pairs.shape[1] // 2, 2)))


@triton.jit
def _pairs(re, im):
    return tl.reshape(tl.join(re, im), (re.shape[0], 2 * re.shape[1]))


# Not knowing that `entries` is even, Triton gives a lane one bin of every joint, and the sums need no shuffles.
@triton.jit(do_not_specialize=["entries", "samples", "joints", "sources", *Piece._fields])
def contract(
    workspace,
    entries,
    samples,
    joints,
    sources,
    first_sample,
    piece_samples,
    first_source,
    piece_sources,
    BINS: tl.constexpr,
    JOINTS: tl.constexpr,
):
    """A program takes some bins of one source, and reads each G once for both sums."""
    tiles = tl.cdiv(entries, BINS)
    piece_source = tl.program_id(0) // tiles
    columns = tl.program_id(0) % tiles * (2 * BINS) + tl.arange(0, 2 * BINS)[None, :]
    inside = columns < 2 * entries

    # A row is one joint's or one sample's records. The gradients follow the spectra, and G follows those.
    record = 2 * entries.to(tl.int64)
    row = sources * record
    priors = workspace + (first_source + piece_source) * record + columns
    maps = priors + (joints + first_sample) * row
    to_gradient = (joints + samples) * row
    adjoints = workspace + 2 * to_gradient + piece_source * record + columns
    adjoint_row = piece_sources * record

    for first_joint in range(0, joints, JOINTS):
        joint = first_joint + tl.arange(0, JOINTS)[:, None]
        live = inside & (joint < joints)
        prior_re, prior_im = _parts(tl.load(priors + joint * row, live, other=0.0))
        dprior_re, dprior_im = _parts(
            tl.load(priors + to_gradient + joint * row, live & (first_sample > 0), other=0.0)
        )
        for sample in range(piece_samples):
            re, im = _parts(tl.load(adjoints + (sample * joints + joint) * adjoint_row, live, other=0.0))
            map_re, map_im = _parts(tl.load(maps + sample * row, inside, other=0.0))
            dmap = maps + to_gradient + sample * row
            earlier = tl.load(dmap, inside & (first_joint > 0), other=0.0)
            dprior_re += re * map_re + im * map_im
            dprior_im += im * map_re - re * map_im
            dmap_re = tl.sum(re * prior_re + im * prior_im, 0, keep_dims=True)
            dmap_im = tl.sum(im * prior_re - re * prior_im, 0, keep_dims=True)
            tl.store(dmap, earlier + _pairs(dmap_re, dmap_im), inside)
        tl.store(priors + to_gradient + joint * row, _pairs(dprior_re, dprior_im), live)
        tl.debug_barrier()  # The next joints may read these sums in other threads.
