"""The calls that layers and functions make: arguments as users give them, results as torch returns them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastpose.ops.recurrent import function, sequences, shortcut
from fastpose.ops.recurrent.checks import autocast_dtype, checked, require_tensor
from fastpose.ops.recurrent.scan import FrozenWeights, Scan, Stack, State, Weights, each
from fastpose.ops.recurrent.sequences import Lengths, Rows


class Network(NamedTuple):
    """A stack as its owner describes it. `names` is as in `checks.checked`."""

    cell: str
    inputs: int
    hidden: int
    outputs: int
    directions: int
    weights: Sequence[Weights]
    names: Sequence[Sequence[str]]
    batch_first: bool = False


def _states(network: Network, hx: Any) -> list[Any]:
    if hx is None:
        return []
    if network.cell == "lstm" and len(hx) != 2:
        raise RuntimeError(f"hx must be a pair (h, c), got {len(hx)} entries")
    return list(hx) if network.cell == "lstm" else [hx]


def _initial_state(network: Network, hx: Any, dimensions: int) -> list[Tensor]:
    states = _states(network, hx)
    for state, name in zip(states, network.names[0], strict=False):
        require_tensor(state, name)
        if state.dim() != dimensions:
            raise RuntimeError(f"for this input {name} should be {dimensions}-D, got {state.dim()}-D")
    return states


def _prepare(
    network: Network, rows: Rows, states: Sequence[Tensor], lone: bool = False
) -> tuple[Scan, Stack, bool]:
    cell, inputs, hidden, outputs, directions, weights, names, _ = network
    x, steps, batch, lengths, offsets, reset = rows
    if x.shape[1] != inputs:
        raise RuntimeError(f"input.size(-1) must be equal to input_size. Expected {inputs}, got {x.shape[1]}")
    scan = Scan(
        cell,
        hidden,
        outputs,
        directions,
        steps,
        batch,
        autocast_dtype(x) or x.dtype,
        lengths,
        offsets,
        reset,
        lone,
    )
    return scan, *checked(scan, x, State(*states, *[None] * (2 - len(states))), weights, names)


def _rows(network: Network, input: Tensor | PackedSequence, lengths: Lengths | None, reset: Any) -> Rows:
    if isinstance(input, PackedSequence):
        return sequences.from_packed(input, lengths, reset)
    return sequences.from_padded(input, network.batch_first, lengths, reset)


def _identify(network: Network, input: Any, hx: Any, form: str) -> shortcut.Call | None:
    h, c = hx, None
    if network.cell == "lstm" and hx is not None:
        if type(hx) is not tuple or len(hx) != 2 or hx[1] is None or (hx[0] is None and form != "step"):
            return None
        h, c = hx
    return shortcut.identify(
        (network.directions, form, network.cell, network.batch_first), input, h, c, network.weights
    )


def run_sequence(
    network: Network,
    input: Tensor | PackedSequence,
    hx: Any,
    lengths: Lengths | None,
    reset: Tensor | PackedSequence | None,
    dropout: float = 0.0,
    return_cells: bool = False,
) -> Any:
    """(output, final state) and, if asked, the last layer's cells, laid out like the input."""
    simple = lengths is None and reset is None and not (dropout or return_cells)
    call = _identify(network, input, hx, "sequence") if simple else None
    if call and (known := shortcut.known.get(call.key)):
        return _sequence_results(*shortcut.run(call, known, network.weights))
    rows = _rows(network, input, lengths, reset)
    unbatched = not isinstance(input, PackedSequence) and input.dim() == 2
    states = _initial_state(network, hx, 2 if unbatched else 3)
    scan, stack, plain = _prepare(
        network, rows, [state.unsqueeze(1) for state in states] if unbatched else states
    )
    # The first such call takes the shortcut too, since checkpointing needs every repeat to save the same tensors.
    if call and (unbatched or not network.batch_first or 1 in (rows.steps, rows.batch)):
        entries = len(network.weights)
        if known := shortcut.learn(call, scan, stack, (entries,) if unbatched else (entries, rows.batch)):
            return _sequence_results(*shortcut.run(call, known, network.weights))
    if isinstance(input, PackedSequence):
        stack = stack._replace(initial=_reordered(stack.initial, input.sorted_indices, rows.batch))
    y, h, c, cells = function.run(scan, stack, plain, dropout, return_cells)

    final, per_step = State(h, c), [y] if cells is None else [y, cells]
    if isinstance(input, PackedSequence):
        final = _reordered(final, input.unsorted_indices, rows.batch)
        results: list[Any] = [PackedSequence(tensor, *input[1:]) for tensor in per_step]
    else:
        results = [sequences.to_padded(tensor, input, rows, network.batch_first) for tensor in per_step]
    if unbatched:
        final = each(final, lambda state: state.squeeze(1))
    return *_sequence_results(results[0], *final), *results[1:]


def _sequence_results(y: Any, h: Tensor | None, c: Tensor | None) -> tuple[Any, Any]:
    return y, h if c is None else (h, c)


def _reordered(states: State, order: Tensor | None, batch: int) -> State:
    if order is None:
        return states
    if order.shape != (batch,):
        raise RuntimeError(f"a packed input of {batch} sequences has {order.numel()} sorted_indices")
    return each(states, lambda state: state.index_select(1, order))


def _single_step(input: Tensor) -> Rows:
    require_tensor(input, "input")
    if input.dim() not in (1, 2):
        raise ValueError(f"expected the input to be 1-D or 2-D, got {input.dim()}-D")
    x = input if input.dim() == 2 else input.unsqueeze(0)
    return Rows(x, 1, x.shape[0], None, None, None)


def _prepare_step(network: Network, input: Tensor, hx: Any) -> tuple[Scan, Stack, bool]:
    rows = _single_step(input)
    stacked: list[Any] = []
    for state, name in zip(_states(network, hx), network.names[0], strict=False):
        if state is not None:
            require_tensor(state, name)
            if state.dim() not in (1, 2):
                raise ValueError(f"expected {name} to be 1-D or 2-D, got {state.dim()}-D")
        stacked.append(
            None if state is None else state[None, None] if input.dim() == 1 else state.unsqueeze(0)
        )
    return _prepare(network, rows, stacked, lone=True)


def run_step(network: Network, input: Tensor, hx: Any) -> Any:
    """One step of a cell on (batch, features) or (features,): h, or for an LSTM (h, c)."""
    call = _identify(network, input, hx, "step")
    known = call and shortcut.known.get(call.key)
    if not known:
        scan, stack, plain = _prepare_step(network, input, hx)
        known = call and shortcut.learn(call, scan, stack, None)
    if call and known:
        h, _, c = shortcut.run(call, known, network.weights)
    else:
        # One step's y and cells are its h and c, in the shape that a cell returns.
        h, _, _, c = function.run(scan, stack, plain, keep_cells=network.cell == "lstm")
        if input.dim() == 1:
            h, c = h.squeeze(0), None if c is None else c.squeeze(0)
    return h if c is None else (h, c)


def frozen(network: Network) -> Network:
    """The network with weights that the caller promises never to change."""
    like = network.weights[0].ih
    assert like is not None
    _, stack, _ = _prepare(network, _single_step(like.new_empty(0, network.inputs)), [])
    # Aliases keep the shapes that were checked, whatever is later assigned to `.data`.
    aliases = (each(entry, Tensor.detach) for entry in stack.weights)
    return network._replace(weights=FrozenWeights(aliases))


def explain(network: Network, input: Tensor | PackedSequence, single_step: bool = False) -> str:
    rows = _single_step(input) if single_step else _rows(network, input, None, None)  # type: ignore[arg-type]
    return function.explain(*_prepare(network, rows, [], single_step))
