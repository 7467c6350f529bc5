"""Plans for every card, and the machine code that they give."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpose.ops.spatial import gpu_plan
from fastpose.ops.spatial.gpu_plan import SWEEP, Tuning, plan_transform
from fastpose.ops.spatial.plan import Plan, crop
from tests.emulator.cards import CARDS, check_compiles, disassemble

H100 = CARDS["H100"]
HEADLINE = crop(60, 120), crop(90, 180)


def transforms(rows, columns, limits, tuning=None):
    return [
        plan_transform(rows, columns, dtype, limits, tuning or Tuning())
        for dtype in (torch.float32, torch.float64)
    ]


@pytest.mark.parametrize("card", CARDS)
def test_the_headline_compiles_without_spills(card):
    small = crop(60, 5), crop(90, 5)
    direct = gpu_plan.direct_variants(*small, gpu_plan.plan_direct(*small, torch.float32, Tuning()))
    for variant in gpu_plan.transform_variants(*HEADLINE, *transforms(*HEADLINE, CARDS[card])) + direct:
        check_compiles(variant, CARDS[card])


def test_the_tiled_transform_compiles_without_spills():
    axis = crop(128, 256)
    fast, exact = transforms(axis, axis, H100)
    assert not fast.resident
    for variant in gpu_plan.transform_variants(axis, axis, fast, exact):
        if dict(variant.constants)["T"] == torch.float32:  # Float64 is tiled in the test above.
            check_compiles(variant, H100)


def test_the_hot_loop_moves_whole_bins_and_waits_for_no_sum():
    pytest.importorskip("cupy")
    fast, exact = transforms(*HEADLINE, H100)
    assert fast.resident and exact.resident and fast.blocks == 2
    (messages,) = (
        v for v in gpu_plan.transform_variants(*HEADLINE, fast, exact) if v.function.endswith(":messages")
    )
    code = disassemble(messages, H100)
    assert code.count("LDG.E.64") >= 2 * fast.down[-1]
    assert "REDG.E.ADD.F32" in code and "ATOMG.E.ADD.F32" not in code


@settings(max_examples=150)
@given(
    sizes=st.tuples(*[st.integers(1, 40) | st.integers(1, 700)] * 4),
    counts=st.tuples(st.integers(1, 70), st.integers(1, 30), st.integers(1, 30)),
    limits=st.sampled_from(list(CARDS.values())),
    tuning=st.sampled_from([Tuning(), *SWEEP]),
)
def test_every_plan_fits_its_card_and_covers_every_pair_once(sizes, counts, limits, tuning):
    rows, columns = crop(*sizes[:2]), crop(*sizes[2:])
    fast, exact = transforms(rows, columns, limits, tuning)
    for transform in (fast, exact):
        assert transform.height >= rows.length and 2 * transform.width >= columns.length
        assert transform.blocks * (transform.shared_bytes + 1024) <= limits.shared_bytes + 1024
        assert transform.tile_rows > 0 and transform.tile_columns > 0
    samples, joints, sources = counts
    assert (
        1
        <= gpu_plan.plan_forward(Plan(rows, columns, 1, 0), counts, False, fast, exact, limits, tuning).groups
        <= sources
    )
    covered = torch.zeros(samples, sources)
    for _, piece in gpu_plan.plan_backward(counts, fast, exact, limits, tuning).pieces:
        covered.narrow(0, *piece[:2]).narrow(1, *piece[2:]).add_(1)
        assert piece.piece_samples * piece.piece_sources * joints * fast.record_bytes <= max(
            tuning.piece_bytes, joints * fast.record_bytes
        )
    assert (covered == 1).all()


@pytest.mark.parametrize("joints", [4, 14, 28])
@pytest.mark.parametrize("samples", [16, 160])
def test_memory_grows_with_joints_and_not_with_their_square(samples, joints):
    fast, exact = transforms(*HEADLINE, H100)
    sizes = samples, joints, joints
    forward = gpu_plan.plan_forward(Plan(*HEADLINE, 1, 0), sizes, False, fast, exact, H100, Tuning())
    backward = gpu_plan.plan_backward(sizes, fast, exact, H100, Tuning())
    priors, maps = joints * joints * fast.record_bytes, samples * joints * fast.record_bytes
    assert 4 * forward.elements <= priors + maps + (96 << 20)
    assert 4 * backward.elements <= 2 * (priors + maps) + (96 << 20)
