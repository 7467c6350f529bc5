import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastpose.inference.sequence import estimates
from fastpose.models import forest
from fastpose.models.cnn import Trunk
from fastpose.models.depth import Architecture, DepthModel, DepthNetwork
from fastpose.models.heads import Estimate, MixtureHead, PointHead, masked_loss
from fastpose.models.names import RECURRENCES
from fastpose.models.temporal import Temporal


def size(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("published", [False, True])
def test_trunk_has_the_thesis_size(published):
    with torch.device("meta"):
        trunk = DepthNetwork(Architecture("cnn", 14, as_published=published)).trunk
    assert size(trunk) == 8_092_032
    assert [stage.dropout for stage in trunk.stages] == [0.5 * published, 0, 0]


@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrent_stacks_have_the_thesis_sizes(name):
    cell, layers, bidirectional = RECURRENCES[name]
    gates, peepholes, directions = (
        {"RNN": 1, "GRU": 3, "LSTM": 4}[cell],
        3 * 128 * (cell == "LSTM"),
        1 + bidirectional,
    )
    inputs = [1024] + [128 * directions] * (layers - 1)
    expected = sum(directions * (gates * 128 * (width + 128 + 2) + peepholes) for width in inputs)
    assert size(Temporal(1024, RECURRENCES[name])) == expected


def test_folding_the_normalisation_changes_nothing():
    trunk, crops = Trunk(), torch.rand(3, 120, 60)
    with torch.no_grad():
        for _ in range(15):
            trunk(crops)
        before = trunk.eval()(crops)
        trunk.fold()
        torch.testing.assert_close(trunk(crops), before, atol=2e-4, rtol=1e-4)
    assert not list(trunk.buffers())


@pytest.mark.parametrize("name", ["rnn", "gru", "deep-lstm"])
def test_carried_state_continues_a_causal_stack(name):
    stack, inputs = Temporal(16, RECURRENCES[name]).eval(), torch.randn(2, 9, 16)
    first, state = stack(inputs[:, :4])
    assert state.shape == stack.state_shape(2)
    torch.testing.assert_close(torch.cat([first, stack(inputs[:, 4:], state)[0]], 1), stack(inputs)[0])


def test_only_the_forward_direction_carries_state():
    stack, inputs = Temporal(16, RECURRENCES["bilstm"]).eval(), torch.randn(2, 9, 16)
    later = stack(inputs[:, 4:], stack(inputs[:, :4])[1])[0]
    torch.testing.assert_close(later, stack(inputs)[0][:, 4:])


@pytest.mark.parametrize(
    ("head", "kind"), [*((PointHead(5), k) for k in ("distance", "l1", "l2")), (MixtureHead(5, 3), "l2")]
)
@pytest.mark.parametrize("junk", [0.0, float("nan"), float("inf")])
def test_masked_labels_change_neither_loss_nor_gradient(head, kind, junk):
    outputs = torch.randn(2, 4, head.width, requires_grad=True)
    targets, mask = torch.randn(2, 4, 5, 3) / 5, torch.rand(2, 4, 5) > 0.4

    def results(targets, mask):
        loss = masked_loss(head, outputs, targets, mask, kind)
        return loss, *torch.autograd.grad(loss, outputs)

    spoiled = torch.where(mask[..., None], targets, junk)
    torch.testing.assert_close(results(spoiled, mask), results(targets, mask), rtol=0, atol=0)
    loss, gradient = results(spoiled, torch.zeros_like(mask))
    assert loss == 0 and not gradient.any()


def test_mixture_agrees_with_torch_distributions():
    head = MixtureHead(4, 3)
    outputs, targets = torch.randn(5, head.width), torch.randn(5, 4, 3) / 5
    log_weights, means, sigmas = head.mixture(outputs)
    d = torch.distributions
    mixture = d.MixtureSameFamily(
        d.Categorical(logits=log_weights), d.Independent(d.Normal(means, sigmas[..., None]), 1)
    )
    torch.testing.assert_close(head.losses(outputs, targets, "l2"), -mixture.log_prob(targets))
    torch.testing.assert_close(tuple(head(outputs)), (mixture.mean, mixture.variance.sum(-1).sqrt()))


class RunningSum(DepthModel):
    """Right only if every frame arrives once, in order, with the state of those before it."""

    bidirectional = True

    def estimate(self, features, state=None):
        total = features.cumsum(1) + (0 if state is None else state)
        return Estimate(total[:, :, None], total[..., :1]), total[:, -1:]


@settings(max_examples=40)
@given(pieces=st.lists(st.integers(1, 25), max_size=5), window=st.integers(2, 21))
def test_overlapped_windows_cover_each_frame_once(pieces, window):
    features = torch.randn(sum(pieces), 3)
    found = list(estimates(RunningSum(), features.split(pieces) if pieces else [], window))
    assert bool(found) == bool(pieces)
    if found:
        torch.testing.assert_close(torch.cat([part.offsets[0, :, 0] for part in found]), features.cumsum(0))
        torch.testing.assert_close(
            torch.cat([part.spread[0, :, 0] for part in found]), features[:, 0].cumsum(0)
        )


def test_mean_shift_finds_the_heavier_cluster():
    points = torch.cat([torch.randn(60, 3) * 0.02, 0.5 + torch.randn(20, 3) * 0.02])
    modes, mass = forest.mean_shift(points, torch.ones(80), points.mean(0)[None], (0.3, 0.1, 0.1))
    assert modes.norm() < 0.01 and 40 < mass < 60


def test_depth_differences_read_the_background_outside_the_crop():
    crops = torch.arange(1.0, 13).view(1, 4, 3)
    probes = torch.tensor([[[1, 1], [0, 0]], [[0, -5], [-1, 0]]])
    assert forest.depth_differences(crops, torch.tensor([[4]]), probes).tolist() == [[[9 - 5, 0 - 2]]]
