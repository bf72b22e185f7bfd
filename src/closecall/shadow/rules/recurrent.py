"""Recurrent kernels. They save state in a buffer of bytes, so backward starts from the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import private
from closecall.shadow.call import Call
from closecall.shadow.rules.table import gradients, rule

# In the order of `mode`, in cuDNN and in MIOpen.
_NETWORKS: tuple[Any, ...] = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)


def _onednn_layer(operands: Sequence[Tensor], call: Call) -> tuple[Tensor, Tensor, Tensor]:
    frames, input_weight, hidden_weight, input_bias, hidden_bias, hidden, cell = operands
    biases = (input_bias, hidden_bias) if call["has_biases"] else ()
    outputs = []
    for frame in frames.flip(0) if call["reverse"] else frames:
        hidden, cell = torch.lstm_cell(frame, (hidden, cell), input_weight, hidden_weight, *biases)
        outputs.append(hidden)
    return torch.stack(outputs[::-1] if call["reverse"] else outputs), hidden, cell


@rule("mkldnn_rnn_layer")
def _onednn_lstm(wide: Call, real: Call) -> Any:
    return _onednn_layer(wide.args[:7], wide)


@rule("mkldnn_rnn_layer_backward")
def _onednn_lstm_backward(wide: Call, real: Call) -> Any:
    found: list[Tensor | None] = [
        *gradients(lambda leaves: _onednn_layer(leaves, wide), wide.args[:7], wide.args[10:13])
    ]
    if not wide["has_biases"]:
        found[3:5] = None, None
    return found


def _cudnn_states(call: Call) -> list[Tensor]:
    return [state for state in (call["hx"], call["cx"]) if state is not None]


def _cudnn_network(operands: Sequence[Tensor], call: Call) -> tuple[Tensor, ...]:
    if call["dropout"] and call["train"] and call["num_layers"] > 1:
        raise NotImplementedError("the kernel draws out of sight")
    count = len(_cudnn_states(call))
    frames, states, weights = operands[0], operands[1 : 1 + count], list(operands[1 + count :])
    state = list(states) if count == 2 else states[0]
    # A layer has two weights, perhaps two biases, and perhaps a projection.
    has_biases = call["weight_stride0"] >= 4
    settings = weights, has_biases, call["num_layers"], 0.0, False, call["bidirectional"]
    network = _NETWORKS[call["mode"]]
    with private.without_cudnn():
        if call["batch_sizes"]:
            sizes = torch.tensor(call["batch_sizes"], device="cpu")
            return tuple(network(frames, sizes, state, *settings))
        return tuple(network(frames, state, *settings, call["batch_first"]))


@rule("_cudnn_rnn", "miopen_rnn")
def _cudnn_rnn(wide: Call, real: Call) -> Any:
    return _cudnn_network([wide["input"], *_cudnn_states(wide), *wide["weight"]], wide)


@rule("_cudnn_rnn_backward", "miopen_rnn_backward")
def _cudnn_rnn_backward(wide: Call, real: Call) -> Any:
    states = _cudnn_states(wide)
    frames, *rest = gradients(
        lambda leaves: _cudnn_network(leaves, wide),
        [wide["input"], *states, *wide["weight"]],
        [wide["grad_output"], wide["grad_hy"], wide["grad_cy"]],
    )
    weights = rest[len(states) :] if wide["output_mask"][3] else []
    return frames, rest[0], rest[1] if len(states) == 2 else None, weights
