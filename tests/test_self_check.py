import pytest
import torch

import fastpose
from fastpose.runtime import self_check


def comparison(offset, calls):
    def compare(generator):
        calls.append(None)
        expected = torch.rand(5, generator=generator)
        yield expected + offset, expected

    return compare


def test_a_variant_is_checked_once_and_leaves_the_seed_alone():
    calls, state = [], torch.get_rng_state()
    for variant in (1, 1, 2):
        assert self_check.refusal("good", variant, comparison(1e-6, calls), 1e-4) is None
    assert len(calls) == 2
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("offset", [0.1, float("nan")])
def test_a_mismatch_is_refused_and_warns_once(offset, recwarn):
    for _ in range(2):
        assert "is off by" in self_check.refusal("bad", str(offset), comparison(offset, []), 1e-4)
    assert len(recwarn) == 1


def test_a_failure_to_compile_is_named_and_only_auto_warns(recwarn):
    def compare(generator):
        raise RuntimeError("no such instruction")

    with fastpose.backend("native"):
        assert "no such instruction" in self_check.refusal("broken", 0, compare, 1e-4)
    assert not recwarn


def test_a_shortage_of_memory_is_no_verdict():
    def compare(generator):
        raise RuntimeError("CUDA_ERROR_OUT_OF_MEMORY")

    with pytest.raises(RuntimeError, match="OUT_OF_MEMORY"):
        self_check.refusal("crowded", 0, compare, 1e-4)
    assert self_check.refusal("crowded", 0, comparison(0, []), 1e-4) is None


def test_the_comparison_can_differentiate_under_inference_mode():
    def compare(generator):
        x = torch.rand(3, generator=generator).requires_grad_()
        yield torch.autograd.grad(x.square().sum(), x)[0], 2 * x

    with torch.inference_mode():
        assert self_check.refusal("gradient", 0, compare, 1e-6) is None
