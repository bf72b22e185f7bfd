"""Programs that use PyTorch in ways that its databases of single ops do not."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from tests.shadow.native import Program

PROGRAMS: dict[str, Callable[[], Program]] = {}


def on_matrix(*, backward=False):
    def register(function):
        PROGRAMS[function.__name__] = lambda: Program(
            function, (torch.randn(4, 6, requires_grad=backward),)
        )
        return function

    return register


def built(make):
    PROGRAMS[make.__name__] = make
    return make


@on_matrix(backward=True)
def writes_through_views(x):
    y = x / 3
    y[1].mul_(1.1)
    y.t()[::2] += y.t()[1::2] / 7
    y.diagonal().add_(0.1)
    return y, y.flatten()[3:].expand(2, -1)


@on_matrix()
def writes_to_its_input(x):
    return x[1:].div_(3).sum(), x * 1.1


@on_matrix(backward=True)
def in_place_views(x):
    return (x / 3).t_().unsqueeze_(0).transpose_(0, 2).squeeze_().sin()


@on_matrix()
def fills_an_expanded_tensor(x):
    y = x[0] / 3
    y[:2].expand(3, 2).fill_(0.1)
    return y


@on_matrix()
def reaches_past_its_view(x):
    return torch.as_strided_copy(x[1], (2, 2), (7, 2), 3) / 3


@on_matrix()
def out_arguments(x):
    grown, values, indices = x.new_empty(0), x.new_empty(0), torch.empty(0, dtype=torch.long)
    torch.mm(x, x.t(), out=grown)
    torch.max(grown / 3, 0, out=(values, indices))
    torch.div(x[0, :4], 3, out=grown[1])
    joined = torch.cat([grown, grown], out=(x / 7).resize_(0))
    return joined, values, indices, torch.arange(0, 1, 0.1, out=x.new_empty(0))


@on_matrix()
def resizes(x):
    y = (x / 3).resize_(40)
    y[24:].fill_(0.1)
    return y * 1.1, (x / 7).resize_(5), (x / 3).resize_as_(x.new_zeros(50))[:24].clone()


@on_matrix()
def borrowed_storage(x):
    y, z = x / 3, x.new_empty(0)
    z.set_(y).mul_(1.1)
    w = x.new_empty(0).set_(y.untyped_storage(), 2, (3,), (2,))
    swapped = x.clone()
    swapped.data = y / 7
    return y, z, w.sin(), swapped + 1


@on_matrix()
def deep_copies(x):
    return copy.deepcopy(x / 3).sin()


@on_matrix(backward=True)
def complex_views(x):
    z = torch.view_as_complex((x / 3).view(4, 3, 2))
    w = z.conj() * torch.polar(x[:, :3].abs(), x[:, 3:])
    w.conj().mul_(1.1 + 0.3j)
    w.real.div_(3)
    return w.conj().imag, torch.fft.irfft(w.conj()), w.mH @ w, torch.view_as_real(w)


@on_matrix()
def inference_mode(x):
    with torch.inference_mode():
        y = F.linear(x, x / 3).softmax(-1).reshape(2, 8).t().contiguous()
        y[0] += 0.1
        return F.layer_norm(y, (2,)).to(x.dtype), F.dropout(y, 0.5), y.sum().item()


@on_matrix(backward=True)
def checkpointed_dropout(x):
    return checkpoint(lambda t: F.dropout(t.sin(), 0.3).exp(), x, use_reentrant=False)


@on_matrix(backward=True)
def double_backward(x):
    (slope,) = torch.autograd.grad(x.tanh().square().sum(), x, create_graph=True)
    return slope


@on_matrix()
def function_transforms(x):
    inner = torch.func.vmap(torch.func.grad(lambda row: (row / 3).sin().sum()))
    return inner(x), torch.func.jvp(lambda t: t.tanh() * x, (x,), (x / 3,))


@on_matrix()
def integers_that_become_floats(x):
    n = torch.arange(6)
    return x * (n / 7), n.sqrt() + x, torch.where(x > 0, 0.1, 0.3), n * x[0, 0], n.sum() * 0.1


@on_matrix()
def foreach_ops(x):
    parts = list((x / 3).unbind())
    torch._foreach_mul_(parts, 1.1)
    torch._foreach_addcdiv_(parts, list(x), list(x.exp()), 0.1)
    torch._foreach_copy_(parts[:1], [x[0] / 7])
    return parts, torch._foreach_norm(parts), torch._foreach_round(parts)


@on_matrix()
def branches(x):
    return [
        torch.cond(x.sum() > limit, lambda t: t.sin() / 3, lambda t: t.cos() / 3, (x,))
        for limit in (-100, 100)
    ]


@on_matrix(backward=True)
def branch_with_gradients(x):
    closed_over = x / 3
    return torch.cond(x.sum() > 0, lambda t: t.sin() * closed_over, lambda t: t.cos(), (x,))


@on_matrix()
def loop(x):
    return torch.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t.sin()), (torch.tensor(0), x))


@on_matrix(backward=True)
def scan_and_map(x):
    running = scan(lambda total, row: (total + row / 3, total * row), x[0].clone(), x)
    return running, map_rows(lambda row: row.sin(), x)


@on_matrix()
def flexible_attention(x):
    q = (x / 3).repeat(1, 4)[None, None, :, :16]
    return flex_attention(q, q, q, score_mod=lambda score, b, h, i, j: score + (i - j) / 3)


@on_matrix(backward=True)
def sparse_product(x):
    links = (x / 3).to_sparse()
    return torch.sparse.mm(links, x.t() / 7), (links * 1.1).to_dense()


@built
def sparse_gradients():
    return Program(nn.Embedding(9, 4, sparse=True), (torch.tensor([1, 3, 1, 1]),))


@built
def sparse_optimizer():
    def steps(x):
        weight, rows = (x / 3).requires_grad_(), torch.tensor([1, 3, 1])
        optimizers = torch.optim.SGD([weight], 0.1), torch.optim.SparseAdam([weight])
        for optimizer in optimizers:
            F.embedding(rows, weight, sparse=True).sin().sum().backward()
            optimizer.step()
        return weight.detach()

    return Program(steps, (torch.randn(4, 6),))


@built
def embedding_bags():
    return Program(nn.EmbeddingBag(9, 4, mode="sum"), (torch.tensor([[1, 3], [1, 8]]),))


@built
def weight_norm():
    return Program(nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), (torch.randn(4, 6),))


@built
def spectral_norm():
    return Program(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), (torch.randn(4, 6),))


@built
def onednn_lstm():
    lstm = nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True, bias=False)
    return Program(lstm, (torch.randn(2, 5, 3, requires_grad=True),))


class _Inference(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner.eval()

    def forward(self, *args, **kwargs):
        with torch.no_grad():
            return self.inner(*args, **kwargs)


@built
def padded_encoder_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    return Program(_Inference(encoder), (torch.randn(2, 5, 8),), {"src_key_padding_mask": padding})


def _training(make, **options):
    def steps(x):
        weight = (x / 3).requires_grad_()
        optimizer = make([weight], lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            (weight * x).sin().sum().backward()
            nn.utils.clip_grad_norm_([weight], 0.5)
            optimizer.step()
        return weight.detach()

    return lambda: Program(steps, (torch.randn(4, 6),))


PROGRAMS |= {
    "fused_adamw": _training(torch.optim.AdamW, fused=True, amsgrad=True),
    "fused_sgd": _training(torch.optim.SGD, fused=True, momentum=0.9),
    "fused_adagrad": _training(torch.optim.Adagrad, fused=True),
    "foreach_adam": _training(torch.optim.Adam, foreach=True),
}
