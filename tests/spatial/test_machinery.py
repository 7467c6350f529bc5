"""SpatialModel under PyTorch's compilers, transforms and process models."""

import copy
import io
import itertools
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fastpose
from fastpose.functional import spatial_messages
from fastpose.nn import SpatialModel
from fastpose.ops.spatial import cpu
from tests.spatial.definition import by_definition, random_inputs, results, sharp_inputs
from tests.spatial.test_kernels import threads

BATCH = {"heatmaps": {0: torch.export.Dim("batch")}}


@pytest.fixture
def layer():
    layer = SpatialModel(2, (9, 12), sources=3)
    torch.nn.init.normal_(layer.weight)
    return layer


@pytest.fixture
def maps():
    return torch.rand(4, 3, 8, 10, requires_grad=True)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, forward = [], cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    return calls


def step(function, layer, maps):
    out = function(maps)
    return [out, *torch.autograd.grad(out.square().sum(), [maps, *layer.parameters()])]


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_compiles_to_one_graph_for_every_size(layer, backend):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with fastpose.backend(backend), torch._dynamo.config.patch(error_on_recompile=True):
        for shape in ((4, 3, 8, 10), (5, 3, 21, 6)):
            maps = torch.rand(shape, requires_grad=True)
            torch.testing.assert_close(step(compiled, layer, maps), step(layer, layer, maps))


def test_inductor_runs_our_kernel(layer, kernel_calls):
    torch.compiler.reset()
    maps = torch.rand(8, 3, 60, 90, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True)
    assert all(map(torch.equal, step(compiled, layer, maps), step(layer, layer, maps)))
    assert len(kernel_calls) == 2


def test_operator_registration():
    inputs = [x.requires_grad_(i > 0) for i, x in enumerate(random_inputs(2, 2, 3, (6, 7), (5, 9)))]
    torch.library.opcheck(torch.ops.fastpose.spatial_forward.default, (*inputs, 1.0, 1e-6))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_runs_our_kernel(layer, maps, strict, kernel_calls):
    sizes = {"heatmaps": dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)}
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(layer, (maps,), dynamic_shapes=BATCH if strict else sizes, strict=strict), file
    )
    other = torch.rand(7, 3, 8, 10)
    assert torch.equal(torch.export.load(file).module()(other), layer(other))
    assert len(kernel_calls) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_has_standard_operators_and_no_round_off(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    maps, weight, bias = sharp_inputs(3, 2, (12, 15), (20, 31), 100, 1e-8)
    layer, path = SpatialModel(2, (20, 31)).eval(), tmp_path / "layer.onnx"
    layer.load_state_dict({"weight": weight, "bias": bias})
    axes = {"dynamic_shapes": BATCH} if dynamo else {"dynamic_axes": {"heatmaps": [0]}}
    torch.onnx.export(
        layer, (maps[:2],), path, input_names=["heatmaps"], dynamo=dynamo, verbose=False, **axes
    )
    (out,) = onnxruntime.InferenceSession(path).run(None, {"heatmaps": maps.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), layer(maps), atol=1e-4, rtol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(native, layer, maps, reentrant):
    expected = step(layer, layer, maps)[1:]
    checkpoint(layer, maps, use_reentrant=reentrant).square().sum().backward()
    assert all(map(torch.equal, (maps.grad, layer.weight.grad, layer.bias.grad), expected))


def test_gradient_scaler(native, layer, maps):
    twin, scaler = copy.deepcopy(layer), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.float16):
        scaler.scale(layer(maps).mean()).backward()
    scaler.step(torch.optim.SGD(layer.parameters(), 1))
    twin(maps).mean().backward()
    torch.testing.assert_close(layer.weight, twin.weight - twin.weight.grad)


def test_second_derivatives():
    maps, weight, bias = random_inputs(1, 2, 2, (3, 4), (4, 3), torch.float64)
    inputs = [x.requires_grad_() for x in (maps + 0.1, weight, bias)]
    assert torch.autograd.gradcheck(spatial_messages, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(spatial_messages, inputs, fast_mode=True)


def test_per_sample_gradients(layer, maps):
    def loss(parameters, sample):
        return torch.func.functional_call(layer, parameters, sample[None]).square().sum()

    gradients = torch.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), maps)
    expected = torch.stack([step(layer, layer, sample[None])[2] for sample in maps])
    torch.testing.assert_close(gradients["weight"], expected, rtol=1e-4, atol=1e-4)


def test_compiled_transform(layer, maps):
    torch.compiler.reset()
    gradient = torch.compile(
        torch.func.grad(lambda x: layer(x).square().sum()), fullgraph=True, backend="eager"
    )
    torch.testing.assert_close(gradient(maps), step(layer, layer, maps)[1], rtol=1e-4, atol=1e-4)


def test_native_back_end_refuses_transforms(native, layer, maps):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        layer(forward_ad.make_dual(maps, maps))


def test_cotangent_of_zeros_without_memory(native, layer, maps):
    layer(maps).sgn().sum().backward()
    torch.ops.fastpose.spatial_forward(maps, layer.weight, layer.bias, 1.0, 0.0)[0].sgn().sum().backward()
    assert not maps.grad.any()


@pytest.mark.parametrize("size", [8, 100])  # Large results come from a pool.
def test_two_forward_passes_then_both_backward(native, layer, size):
    maps = torch.rand(4, 3, size, size, requires_grad=True)
    other = torch.rand_like(maps, requires_grad=True)
    first, second = layer(maps).square().sum(), layer(other).relu_().sum()
    first.backward()
    second.backward()
    assert torch.equal(maps.grad, step(layer, layer, maps)[1])


def test_flags_that_a_hook_has_cast_are_refused(native, layer, maps):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        out = layer(maps)
    with pytest.raises(RuntimeError, match="dtype"):
        out.sum().backward()


def test_symbolic_tracing(native, layer, maps):
    assert torch.equal(torch.fx.symbolic_trace(layer)(maps), layer(maps))


def test_a_frozen_copy_transforms_its_priors_once_per_size(native, layer, maps, monkeypatch):
    made, spectra = [], cpu.spectra
    monkeypatch.setattr(cpu, "spectra", lambda *arguments: made.append(1) or spectra(*arguments))
    frozen = fastpose.freeze(layer)
    with torch.inference_mode():
        for batch, width in itertools.product((1, 4), range(1, 11)):
            assert torch.equal(frozen(maps[:batch, ..., :width]), layer(maps[:batch, ..., :width]))
    assert len(made) == 8
    assert torch.equal(step(frozen, frozen, maps)[1], step(layer, layer, maps)[1])


@torch.no_grad()
def test_a_frozen_copy_follows_only_its_own_weights(native, layer, maps):
    frozen = fastpose.freeze(layer)
    before = frozen(maps)
    layer.weight.normal_()
    assert torch.equal(pickle.loads(pickle.dumps(frozen))(maps), before)
    assert torch.equal(frozen(maps), before)
    frozen.load_state_dict(layer.state_dict())
    assert torch.equal(frozen(maps), layer(maps))
    assert torch.equal(frozen.double()(maps.double()), layer.double()(maps.double()))


def test_copies(native, layer, maps):
    expected = layer(maps)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(maps), expected)
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize(
    "wrap", [lambda x: prune.l1_unstructured(x, "weight", 0.3), parametrizations.weight_norm]
)
def test_pruning_and_parametrizations(layer, maps, wrap):
    layers = {"native": wrap(copy.deepcopy(layer)), "reference": wrap(layer)}
    for name, model in layers.items():
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimiser.zero_grad()
            with fastpose.backend(name):
                model(maps).square().mean().backward()
            optimiser.step()
    torch.testing.assert_close(*(model.state_dict() for model in layers.values()))


def test_several_threads_at_once():
    cases = [random_inputs(2, 3, 3, (10 + i % 3, 12), (9, 9)) for i in range(24)]
    with threads(2), ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda inputs: results(spatial_messages, inputs), cases))
    for inputs, ours in zip(cases, together, strict=True):
        torch.testing.assert_close(ours, results(by_definition, inputs), rtol=1e-4, atol=1e-4)


def test_data_loader_workers_forked_after_a_kernel_ran(layer, maps):
    with threads(2), torch.no_grad():
        expected = layer(maps)
        loader = torch.utils.data.DataLoader(
            maps.detach(),
            2,
            collate_fn=lambda x: layer(torch.stack(x)),
            num_workers=2,
            timeout=120,
            multiprocessing_context="fork",
        )
        assert torch.equal(torch.cat(list(loader)), expected)


def test_distributed_data_parallel_under_torchrun(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run(
        [*launch, "-m", "tests.spatial.distributed", tmp_path], check=True, cwd=Path(__file__).parents[2]
    )
    for rank in range(2):
        torch.testing.assert_close(*torch.load(tmp_path / f"{rank}.pt"))
