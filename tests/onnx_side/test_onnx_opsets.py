"""An op keeps its shadow at every opset, whatever its spelling and meaning were there."""

import pytest
import torch
import torch.nn.functional as F

import closecall
from tests.onnx_side.graphs import every_op_shadowed, randn, write

WEIGHTS = {
    "gain": randn(4),
    "shift": randn(4, seed=1),
    "variance": randn(4, seed=2).abs(),
    "twice": torch.tensor([1.0, 1, 2, 2]),
    "half": torch.tensor([1.0, 1, 0.5, 0.5]),
    "none": torch.zeros(0),
    "one": torch.tensor([1]),
    "three": torch.tensor([3]),
    "pads": torch.tensor([0, 0, 1, 0, 0, 0, 0, 2]),
    "top": torch.tensor(0.5),
    "pair": randn(2),
}
NORM = "y = BatchNormalization <epsilon = {}> (x, gain, shift, shift, variance)"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
SPELLINGS = [
    *((opset, NORM.format(0.001)) for opset in (7, 9, 14, 15)),
    *((n, f"y = {op}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax") for n in (7, 11, 13)),
    *((n, "y = Softmax <axis = 0> (x)") for n in (11, 13)),
    *((n, f"y = Reduce{op} <axes = [1]> (x)") for op in REDUCTIONS.split() for n in (7, 12)),
    *((18, f"y = Reduce{op}(x, one)") for op in REDUCTIONS.split()),
    *((n, "u = Unsqueeze <axes = [1, 3]> (x) y = Squeeze <axes = [1]> (u)") for n in (7, 11)),
    (13, "u = Unsqueeze(x, one) y = Squeeze(u, one)"),
    (7, "y = Clip <min = 0.0> (x)"),
    (11, 'y = Clip(x, "", top)'),
    (7, "y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 0.5> (x)"),
    (7, 'y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 2], mode = "reflect"> (x)'),
    *((n, "y = Pad(x, pads, top)") for n in (11, 18)),
    (7, "y = Slice <starts = [1], ends = [3], axes = [1]> (x)"),
    (10, "y = Slice(x, one, three, one)"),
    *((n, "y, z = Split <axis = 1, split = [1, 3]> (x)") for n in (7, 11)),
    (13, "y, z = Split <axis = 1> (x)"),
    (7, "y, z = TopK <k = 3> (x)"),
    *((n, "y, z = TopK(x, three)") for n in (10, 11)),
    *((n, "y = Dropout(x)") for n in (7, 10, 12)),
    (7, 'y = Upsample <scales = [1.0, 1.0, 2.0, 2.0], mode = "linear"> (x)'),
    (9, "y = Upsample(x, twice)"),
    *((10, f'y = Resize <mode = "{mode}"> (x, twice)') for mode in ("nearest", "linear")),
    *((10, f'y = Resize <mode = "{mode}"> (x, half)') for mode in ("nearest", "linear")),
    *((n, 'y = Resize <mode = "linear"> (x, none, twice)') for n in (11, 13, 18)),
    *((n, "y = AveragePool <kernel_shape = [2, 2]> (x)") for n in (7, 10, 19)),
    (7, "y = MaxPool <kernel_shape = [2, 2]> (x)"),
    (7, "y = DepthToSpace <blocksize = 2> (x)"),
    (7, "f = Flatten(x) y = Gemm <transB = 1> (f, f, top)"),
    (9, "i = ArgMax <axis = 1> (x) m = ReduceL1 <axes = [1]> (x) y = Scatter <axis = 1> (x, i, m)"),
    (18, "y = GroupNormalization <num_groups = 2> (x, pair, pair)"),
    (21, "y = GroupNormalization <num_groups = 2> (x, gain, shift)"),
]  # fmt: skip


def file(folder, opset, body):
    used = {name: tensor for name, tensor in WEIGHTS.items() if name in body}
    text = f"g (float[2, 4, 6, 6] x) => (float[] y) {{ {body} }}"
    return write(folder, text, weights=used, opset=opset)


def test_every_spelling_has_a_shadow_that_agrees_with_the_runtime(tmp_path):
    from closecall.backends.job import Job
    from closecall.backends.registry import open_side
    from closecall.types.graph import Origin
    from closecall.types.trace import RunRequest, Watch

    job, lost = Job(args=(randn(2, 4, 6, 6),), kwargs={}), []
    for opset, body in SPELLINGS:
        with open_side("model", file(tmp_path, opset, body), job) as side:
            trace = side.run(RunRequest(watch=Watch.PINNED, backward=False))
        (result,) = trace.results.values()
        shadowed = not any(node.origin is Origin.UNSHADOWED for node in trace.nodes)
        if not (shadowed and result.exact.float().allclose(result.real, atol=1e-5)):
            lost.append((opset, body))
    assert lost == []


@pytest.mark.parametrize(("epsilon", "verdict"), [(1e-5, "rounding"), (1.01e-5, "different")])
def test_an_epsilon_below_the_noise_is_seen_at_an_early_opset(tmp_path, epsilon, verdict):
    gain, shift, variance = (WEIGHTS[name] for name in ("gain", "shift", "variance"))

    def reference(x):
        return F.batch_norm(x, shift, variance, gain, shift).flatten(1).softmax(-1).view_as(x)

    body = NORM.format(f"{epsilon:.9f}").replace("y =", "n =") + " y = Softmax(n)"
    report = closecall.compare(reference, file(tmp_path, 11, body), randn(2, 4, 6, 6))
    assert report.verdict == verdict
    assert every_op_shadowed(report)
