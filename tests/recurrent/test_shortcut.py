"""A repeated short call skips the checks, so it must notice every way in which its tensors can differ."""

import pytest
import torch
from torch import nn

import fastpose
from fastpose.runtime import cpu

UNUSUAL = {
    "strided": lambda x: x.t(),
    "negated lazily": torch._neg_view,
    "sparse": lambda x: x.to_sparse(),
    "without memory": lambda x: x.to("meta"),
    "empty": lambda x: torch.empty(0),
    "a subclass": lambda x: x.as_subclass(type("Mine", (torch.Tensor,), {})),
    "no tensor": lambda x: x.numpy(),
}


@pytest.mark.parametrize("change", UNUSUAL.values(), ids=UNUSUAL)
def test_a_survey_declines(isa, change):
    x = torch.randn(3, 4)
    assert cpu.survey((x, x)) and cpu.survey((x, change(x))) is None


def test_a_survey_tells_layouts_apart(isa):
    x, weight = torch.randn(5, 4)[2:], nn.Parameter(torch.ones(1, 4).t())
    assert cpu.survey((x, None, weight))[1:] == ([x.data_ptr(), 0, weight.data_ptr()], True)
    assert cpu.survey((x,)) == (cpu.survey((x.clone(),))[0], [x.data_ptr()], False)
    others = [x, x.view(4, 3), x[None], x.double(), x.int(), x.half(), x.bfloat16(), x[0, 0], None]
    assert len({cpu.survey((other,))[0] for other in others}) == len(others)


def test_a_weight_transposed_in_place_is_read_as_it_is_now(isa):
    cell, x = fastpose.nn.RNNCell(5, 5), torch.randn(2, 5)
    cell(x, x)
    cell.weight_hh.data = cell.weight_hh.data.t()
    torch.testing.assert_close(cell(x, x), nn.RNNCell.forward(cell, x, x))


def test_saved_tensors_may_come_back_in_another_layout(isa):
    cell, x = fastpose.nn.GRUCell(5, 7), torch.randn(3, 5, requires_grad=True)
    leaves = [x, *cell.parameters()]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], -1), lambda t: t[..., 0]):
        out = cell(x)
    torch.testing.assert_close(
        torch.autograd.grad(out.sum(), leaves), torch.autograd.grad(cell(x).sum(), leaves), rtol=0, atol=0
    )


def test_one_short_row_of_an_rnn_cell_trains_on_torchs_op():
    cell, x = fastpose.nn.RNNCell(5, 7), torch.randn(2, 5)
    assert fastpose.explain(cell, x[:1]).startswith("torch") and "Tanh" in cell(x[:1]).grad_fn.name()
    assert fastpose.explain(cell, x).startswith("native")
    with fastpose.backend("native"):
        assert "Recurrence" in cell(x[:1]).grad_fn.name()
