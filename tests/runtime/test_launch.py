"""The launch path on a real card and on the emulator, and the faults that the emulator must catch."""

import struct
from contextlib import nullcontext

import pytest
import torch

from fastpose.runtime import cublas, cuda
from tests.emulator import EmulationError, emulate
from tests.runtime.probes import probe, reverse


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    with emulate() if request.param == "cpu" else nullcontext():
        yield torch.device(request.param)


def run(variant, x, blocks=1, outputs=None, **changes):
    y = x.new_empty(outputs or x.numel())
    values = {"x": x, "y": y, "shift": 0, "scale": 1.0, "offset": 0, "count": y.numel()} | changes
    cuda.card(x.device).kernel(variant).launch((blocks, 1, 1), **values)
    return y


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_arguments_arrive_and_results_round_like_torch(device, dtype):
    x = torch.randn(129, device=device).to(dtype)
    y = run(reverse(dtype), x, blocks=2, outputs=128, shift=1, scale=1.5)
    assert torch.equal(y, (1.5 * x[1:].float()).to(dtype).view(2, 64).flip(1).flatten())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_tensor_core_layout(device, dtype):
    if cuda.card(device).limits.arch < 90:
        pytest.skip("the probe is built for sm_90 and later")
    x = torch.randint(-3, 4, (24, 32 // dtype.itemsize), device=device).to(dtype)
    y = run(probe("multiply", dtype, threads=32), x, outputs=128)
    assert torch.equal(y.view(16, 8), x[:16] @ x[16:].T)


def test_blocks_of_a_cluster_exchange_values(device):
    if cuda.card(device).limits.cluster < 4:
        pytest.skip("needs clusters")
    x = torch.randn(2, 4, 256, device=device)
    y = run(probe("pass_on", shared_bytes=1040, cluster=4), x, blocks=8)
    assert torch.equal(y.view_as(x), x.roll(1, 1))


@pytest.mark.parametrize("change", [{"shift": 2**31}, {"shift": 0.5}, {"count": None}, {"unknown": 1}])
def test_a_bad_argument_raises_before_the_launch(device, change):
    with pytest.raises((struct.error, TypeError)):
        run(reverse(), torch.randn(64, device=device), **change)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_emulator_exposes_a_missing_barrier(order):
    with emulate(order=order):
        assert run(reverse(synchronised=False), torch.randn(64)).isnan().any()


def test_emulator_gives_nan_for_unwritten_and_outside_values():
    with emulate():
        assert run(reverse(), torch.randn(64), count=63).isnan().nonzero().item() == 63
        assert run(reverse(), torch.randn(64), shift=1).isnan().nonzero().item() == 0


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        (reverse(), {"offset": 1}, "wrote outside y"),
        (reverse()._replace(shared_bytes=252), {}, "outside shared memory"),
        (probe("copy_packs", threads=8), {"shift": 1}, "misaligned"),
        (probe("divergent_shuffle"), {}, "deadlock"),
    ],
)
def test_emulator_reports_faults_and_recovers(variant, changes, message):
    x = torch.randn(64)
    with emulate():
        with pytest.raises(EmulationError, match=message):
            run(variant, x, **changes)
        assert torch.equal(run(reverse(), x), x.flip(0))


@pytest.mark.parametrize("before", [7, 0], ids=["on another card", "on none yet"])
def test_a_launch_goes_to_the_cards_context_and_current_stream(before):
    with emulate(guards=False) as card:
        contexts, seen = [before], []
        card.driver.ctxGetCurrent, card.driver.ctxSetCurrent = lambda: contexts[-1], contexts.append
        card.driver.launchKernel = lambda *arguments: seen.append((contexts[-1], arguments[8]))
        card.stream = iter([11, 12]).__next__
        run(reverse(), torch.randn(64)), run(reverse(), torch.randn(64))
    assert seen == [(card.context, 11), (card.context, 12)] and contexts[-1] == before


def test_torch_links_the_entry_points_that_we_call():
    if torch.version.cuda is None:
        pytest.skip("needs a CUDA build of torch")
    # A null handle is refused with CUBLAS_STATUS_NOT_INITIALIZED before anything else is looked at.
    assert cublas._gemm_ex()(*[0] * 19) == 1
    for name in ("cudaStreamCreateWithFlags", "cublasGetMathMode", "cublasSetMathMode"):
        assert hasattr(cuda.torch_libraries(), name)
