"""A direct 2-D convolution in C++, with gradients, that writes through raw pointers.

It keeps its output buffer between calls. The correct version fills that buffer before adding to
it; the stale one does so only when there is a bias, so without one only its first call is right.

The kernel runs on the CPU. Tensors on another device are copied there and back.
"""

import functools
import os
import sysconfig

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = r"""
#include <ATen/core/Tensor.h>
#include <torch/csrc/utils/pybind.h>

using at::Tensor;

// Calls visit(input index, weight index, output index) for every product in the convolution.
template <typename Visit>
void each_product(const Tensor& x, const Tensor& w, const Tensor& y, int64_t stride, int64_t pad,
                  Visit visit) {
  const int64_t N = x.size(0), C = x.size(1), H = x.size(2), W = x.size(3);
  const int64_t F = w.size(0), K = w.size(2), P = y.size(2), Q = y.size(3);
  for (int64_t n = 0; n < N; ++n)
    for (int64_t f = 0; f < F; ++f)
      for (int64_t p = 0; p < P; ++p)
        for (int64_t q = 0; q < Q; ++q)
          for (int64_t c = 0; c < C; ++c)
            for (int64_t i = 0; i < K; ++i)
              for (int64_t j = 0; j < K; ++j) {
                const int64_t row = p * stride + i - pad, column = q * stride + j - pad;
                if (row >= 0 && row < H && column >= 0 && column < W)
                  visit(((n * C + c) * H + row) * W + column, ((f * C + c) * K + i) * K + j,
                        ((n * F + f) * P + p) * Q + q);
              }
}

void forward(const Tensor& x, const Tensor& w, const std::optional<Tensor>& bias, Tensor y,
             int64_t stride, int64_t pad, bool stale) {
  const float *input = x.data_ptr<float>(), *weight = w.data_ptr<float>();
  float* output = y.data_ptr<float>();
  const int64_t plane = y.size(2) * y.size(3), filters = y.size(1);
  if (bias || !stale)
    for (int64_t k = 0; k < y.numel(); ++k)
      output[k] = bias ? bias->data_ptr<float>()[k / plane % filters] : 0.f;
  each_product(x, w, y, stride, pad,
               [&](int64_t a, int64_t b, int64_t c) { output[c] += input[a] * weight[b]; });
}

void backward(const Tensor& x, const Tensor& w, const Tensor& dy, Tensor dx, Tensor dw,
              int64_t stride, int64_t pad) {
  const float *input = x.data_ptr<float>(), *weight = w.data_ptr<float>();
  const float* upstream = dy.data_ptr<float>();
  float *to_input = dx.data_ptr<float>(), *to_weight = dw.data_ptr<float>();
  each_product(x, w, dy, stride, pad, [&](int64_t a, int64_t b, int64_t c) {
    to_input[a] += upstream[c] * weight[b];
    to_weight[b] += upstream[c] * input[a];
  });
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", forward);
  module.def("backward", backward);
}
"""


@functools.cache
def extension():
    """The first build takes about half a minute; PyTorch keeps it for later runs."""
    # pip puts ninja beside the interpreter, which is on the path only in an activated environment.
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
    return load_inline("direct_convolution", SOURCE, no_implicit_headers=True, extra_cflags=["-O2"])


class DirectConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, buffer, stride, padding, stale):
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        extension().forward(x, weight, bias, buffer, stride, padding, stale)
        return buffer.clone()

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        to_x, to_weight = torch.zeros_like(x), torch.zeros_like(weight)
        extension().backward(x, weight, upstream.contiguous(), to_x, to_weight, *ctx.geometry)
        to_bias = upstream.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return to_x, to_weight, to_bias, None, None, None, None


class CppConv2d(nn.Module):
    """Takes the weights and the geometry of a square `nn.Conv2d` without groups or dilation."""

    def __init__(self, like, stale=False):
        super().__init__()
        self.weight = nn.Parameter(like.weight.detach().clone())
        self.bias = None if like.bias is None else nn.Parameter(like.bias.detach().clone())
        self.stride, self.padding, self.stale = like.stride[0], like.padding[0], stale
        self.workspace = torch.zeros(0)
        extension()

    def forward(self, x):
        filters, _, size, _ = self.weight.shape
        sides = [(length + 2 * self.padding - size) // self.stride + 1 for length in x.shape[2:]]
        shape = torch.Size((len(x), filters, *sides))
        if self.workspace.numel() < shape.numel():
            self.workspace = torch.zeros(shape.numel())
        buffer = self.workspace[: shape.numel()].view(shape)
        bias = None if self.bias is None else self.bias.cpu()
        operands = x.cpu().contiguous(), self.weight.cpu().contiguous(), bias, buffer
        return DirectConvolution.apply(*operands, self.stride, self.padding, self.stale).to(
            x.device
        )
