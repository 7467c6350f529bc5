"""Plans fit their cards, kernels compile for each without spilling, and the hot loops are what they should be."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpose.ops.recurrent.gpu_plan import (
    SWEEP,
    Layer,
    Tuning,
    plan_resident,
    product_variants,
    stepwise_variants,
)
from fastpose.ops.recurrent.gpu_schedule import schedule
from fastpose.ops.recurrent.scan import GATES
from tests.emulator.cards import CARDS, check_compiles, disassemble
from tests.recurrent_gpu.rig import PRECISIONS

H100 = CARDS["H100"]


def layer_of(precision, hidden, cell="lstm", outputs=0, peepholes=False):
    mode = PRECISIONS[precision]
    dtype = mode.rounding if mode.autocast else mode.stored
    return Layer(cell, hidden, outputs or hidden, dtype, mode.stored, peepholes, outputs > 0, mode.tf32)


def resident_variants(layer, limits):
    plan = plan_resident(layer, limits, Tuning())
    return plan.forward.variant, plan.backward.variant


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("precision", ["tf32", "float16-autocast"])
def test_the_thesis_layer_compiles_without_spills(card, precision):
    layer, limits = layer_of(precision, 128), CARDS[card]
    for variant in (
        *resident_variants(layer, limits),
        *stepwise_variants(layer),
        *product_variants(layer, limits),
    ):
        check_compiles(variant, limits)


@pytest.mark.parametrize(
    "layer",
    [
        layer_of("float32", 128, peepholes=True),
        layer_of("bfloat16", 128, "gru"),
        layer_of("tf32", 256),
        layer_of("bfloat16-autocast", 512),
        layer_of("tf32", 1024),
        layer_of("float64", 75, outputs=30),
    ],
    ids=lambda layer: f"{layer.cell}-{layer.hidden}-{layer.dtype}",
)
def test_other_layers_compile_without_spills(layer):
    for variant in resident_variants(layer, H100):
        check_compiles(variant, H100)


def test_float64_products_and_cells_compile():
    layer = layer_of("float64", 8, "gru")
    for variant in (*stepwise_variants(layer), *product_variants(layer, CARDS["T4"])):
        check_compiles(variant, CARDS["T4"])


@pytest.mark.parametrize(
    ("precision", "mma"), [("tf32", "HMMA.1688.F32.TF32"), ("float16-autocast", "HMMA.16816.F32")]
)
def test_a_step_waits_for_no_global_memory(precision, mma):
    for variant in resident_variants(layer_of(precision, 128), H100):
        code = disassemble(variant, H100)
        step = code[code.index(mma) : code.rindex("LDGDEPBAR")]
        assert "STAS.128" in step and "LDGSTS" in step
        assert not re.findall(r"\b(?:LDG|LD|ST|LDL|STL|MEMBAR|CCTL)[. ]", step)


@settings(max_examples=300)
@given(
    st.sampled_from(list(CARDS.values())),
    st.sampled_from(list(GATES)),
    st.integers(1, 300) | st.integers(1, 3000),
    st.sampled_from(list(PRECISIONS)),
    st.just(Tuning()) | st.sampled_from(SWEEP),
    st.integers(1, 5000),
    st.data(),
)
def test_plans_fit_the_card_and_cover_the_layer(limits, cell, hidden, precision, tuning, batch, data):
    outputs = data.draw(st.just(0) | st.integers(0, hidden - 1)) if cell == "lstm" else 0
    layer, directions = layer_of(precision, hidden, cell, outputs), data.draw(st.integers(1, 2))
    plan = plan_resident(layer, limits, tuning)
    if plan is None:
        assert hidden > 128 or tuning != Tuning()
        return
    assert plan.team.size * plan.team.units >= hidden and plan.team.size <= limits.multiprocessors
    timing = schedule(layer, plan, batch, directions, limits, tuning._replace(scan="resident"))
    for kernel, tiles in ((plan.forward, timing.forward), (plan.backward, timing.backward)):
        assert kernel.variant.shared_bytes <= limits.shared_bytes
        assert kernel.variant.cluster <= (16 if limits.arch == 90 else limits.cluster)
        assert tiles.rows <= kernel.capacity and tiles.at_once * plan.team.size <= limits.multiprocessors
        assert 0 <= tiles.rows * tiles.teams // directions - batch < tiles.rows
        offsets = [value for name, value in kernel.variant.constants if name.endswith("_at")]
        assert all(offset % 16 == 0 for offset in offsets)
