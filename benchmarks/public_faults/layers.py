"""Norms, recurrent cells, and the front ends of vision, audio and diffusion models."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.public_faults.labels import fault, sides
from benchmarks.public_faults.models import Decoder, tokens, with_class


def with_norm(port):
    model = Decoder()
    return sides(model, with_class(model, nn.LayerNorm, port), tokens())


@fault(
    "harvardnlp/annotated-transformer/pull/119",
    ["Port.forward"],
    "use the biased variance (correction=0)",
)
def case_24():
    class Port(nn.LayerNorm):
        def forward(self, x):
            centred = x - x.mean(-1, keepdim=True)
            return self.weight * centred / (x.var(-1, keepdim=True) + self.eps).sqrt() + self.bias

    return with_norm(Port)


@fault(
    "hkproj/pytorch-transformer/pull/31",
    ["Port.forward"],
    "add eps to the variance inside the root, not to the standard deviation",
)
def case_25():
    class Port(nn.LayerNorm):
        def forward(self, x):
            mean, std = x.mean(-1, keepdim=True), x.std(-1, keepdim=True, correction=0)
            return self.weight * (x - mean) / (std + self.eps) + self.bias

    return with_norm(Port)


@fault(
    "131250208/TPlinker-joint-extraction/issues/37",
    ["Port.forward"],
    "raise variance + eps to the power 0.5, not 2",
)
def case_26():
    class Port(nn.LayerNorm):
        def forward(self, x):
            x = x - x.mean(-1, keepdim=True)
            variance = (x**2).mean(-1, keepdim=True)
            std = (variance + self.eps) ** 2
            return x / std * self.weight + self.bias

    return with_norm(Port)


@fault(
    "tracel-ai/burn/pull/2704",
    ["Port.forward"],
    "apply the reset gate after the hidden state's product with the weights, not before",
)
def case_27():
    class Port(nn.GRU):
        def forward(self, x):
            state, states = x.new_zeros(x.shape[1], self.hidden_size), []
            (wr, wz, wn), (br, bz, bn) = self.weight_hh_l0.chunk(3), self.bias_hh_l0.chunk(3)
            for step in F.linear(x, self.weight_ih_l0, self.bias_ih_l0):
                r, z, n = step.chunk(3, -1)
                r, z = (
                    (r + F.linear(state, wr, br)).sigmoid(),
                    (z + F.linear(state, wz, bz)).sigmoid(),
                )
                n = (n + F.linear(r * state, wn, bn)).tanh()
                states.append(state := (1 - z) * n + z * state)
            return torch.stack(states), state[None]

    model = nn.GRU(6, 10)
    return sides(model, with_class(model, nn.GRU, Port), torch.randn(7, 3, 6))


@fault(
    "ggml-org/llama.cpp/pull/25781",
    ["Port.positions"],
    "interpolate the position table with align_corners=True",
)
def case_28():
    class Tower(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.table = nn.Conv2d(3, 16, 4, 4), nn.Parameter(torch.randn(5, 5, 16))
            self.encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)

        def positions(self, height, width):
            table = self.table
            for axis, length in enumerate((height, width)):
                at = torch.linspace(0, 4, length)
                low, share = at.long(), at.frac().view(-1, *[1] * (2 - axis))
                high = table.index_select(axis, (low + 1).clamp(max=4))
                table = table.index_select(axis, low) * (1 - share) + high * share
            return table

        def forward(self, image):
            x = self.patches(image).permute(0, 2, 3, 1)
            return self.encoder((x + self.positions(*x.shape[1:3])).flatten(1, 2))

    class Port(Tower):
        def positions(self, height, width):
            table = self.table.permute(2, 0, 1)[None]
            return F.interpolate(table, (height, width), mode="bilinear")[0].permute(1, 2, 0)

    model = Tower()
    return sides(model, with_class(model, Tower, Port), torch.randn(1, 3, 36, 12))


@fault(
    "sonos/tract/pull/2654", ["pool"], "count the padding in the average (count_include_pad=True)"
)
def case_29():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AvgPool2d(3, 1, 1), nn.Conv2d(6, 4, 1))
    port = copy.deepcopy(model)
    port[2] = nn.AvgPool2d(3, 1, 1, count_include_pad=False)
    return sides(model, port, torch.randn(1, 3, 10, 10))


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.rand(12, 33))
        self.encoder = nn.Sequential(nn.Conv1d(12, 8, 3), nn.GELU(), nn.Conv1d(8, 8, 3))

    def spectrum(self, wave):
        return torch.stft(wave, 64, 16, window=torch.hann_window(64), return_complex=True)

    def forward(self, wave):
        return self.encoder((self.filters @ self.spectrum(wave).abs() ** 2).log10())


@fault(
    "Blaizzy/mlx-audio/pull/920",
    ["Port.spectrum"],
    "use the periodic Hann window: divide by 64, not 63",
)
def case_30():
    class Port(Features):
        def spectrum(self, wave):
            window = 0.5 * (1 - (2 * math.pi * torch.arange(64) / 63).cos())
            frames = F.pad(wave, (32, 32), "reflect").unfold(-1, 64, 16)
            return torch.fft.rfft(frames * window).mT

    model = Features()
    return sides(model, with_class(model, Features, Port), torch.randn(2, 480))


@fault(
    "janvainer/speedyspeech/issues/34",
    ["Port.spectrum"],
    "pad the audio once: it is padded by hand and again by stft (center=False)",
)
def case_31():
    class Port(Features):
        def spectrum(self, wave):
            frames = wave.shape[-1] // 16 + 1
            wave = F.pad(wave, (32, 32), "reflect")
            full = torch.stft(wave, 64, 16, window=torch.hann_window(64), return_complex=True)
            return full[..., :frames]

    model = Features()
    return sides(model, with_class(model, Features, Port), torch.randn(2, 480))


@fault(
    "0xShug0/audio.cpp/pull/623",
    ["convs.0", "Vocoder.forward"],
    "carry the convolutions' history (left context) from chunk to chunk, not zeros",
)
def case_32():
    class Vocoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Conv1d(4, 8, 1)
            self.convs = nn.ModuleList(nn.Conv1d(8, 8, 3) for _ in range(3))

        def forward(self, x):
            x = self.project(x)
            for conv in self.convs:
                x = conv(F.pad(x, (2, 0))).tanh()
            return x

    model = Vocoder()

    def streaming(latents):
        return torch.cat([model(patch) for patch in latents.split(10, -1)], -1)

    return sides(model, streaming, torch.randn(1, 4, 30))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Sequential(nn.Linear(32, 24), nn.SiLU(), nn.Linear(24, 24))
        self.body = nn.Linear(12, 12)

    def embed(self, t):
        phases = t[:, None].float() * (-math.log(10000) * torch.arange(16) / 16).exp()
        return torch.cat([phases.cos(), phases.sin()], -1)

    def forward(self, x, t):
        scale, shift = self.time(self.embed(t).to(x.dtype))[:, None].chunk(2, -1)
        return self.body(F.layer_norm(x, (12,)) * (1 + scale) + shift)


@fault(
    "flashinfer-ai/flashinfer/pull/3819",
    ["Port.embed"],
    "the sine and cosine halves of the time embedding are swapped: they must be [cos, sin]",
)
def case_33():
    class Port(Denoiser):
        def embed(self, t, flip=True):
            phases = t[:, None].float() * (-math.log(10000) * torch.arange(16) / 16).exp()
            out = torch.cat([phases.cos(), phases.sin()], -1)
            return torch.cat([out[:, 16:], out[:, :16]], -1) if flip else out

    model = Denoiser()
    return sides(
        model, with_class(model, Denoiser, Port), torch.randn(3, 5, 12), torch.tensor([3, 400, 937])
    )


@fault(
    "Stability-AI/stablediffusion/pull/226", ["port"], "give the model the timestep, not its index"
)
def case_34():
    model, steps = Denoiser(), [1, 201, 401]

    def original(x):
        for step in steps:
            x = 0.9 * x + 0.3 * model(x, torch.full((2,), step))
        return x

    def port(x):
        for index in range(len(steps)):
            t = torch.full((2,), index)
            x = 0.9 * x + 0.3 * model(x, t)
        return x

    return sides(original, port, torch.randn(2, 5, 12))


@fault(
    "modelscope/DiffSynth-Studio/pull/1025",
    ["port"],
    "keep the timestep in float32; do not cast it to bfloat16 before the embedding",
    "imprecise",
)
def case_35():
    model = Denoiser().bfloat16()

    def port(x, t):
        t = t.to(x.dtype)
        return model(x, t)

    return sides(
        model, port, torch.randn(4, 5, 12).bfloat16(), torch.tensor([998.39, 987.17, 833.0, 937.0])
    )


@fault(
    "pytorch/executorch/pull/20090",
    ["Port.forward"],
    "accumulate the softmax's sum in float32",
    "imprecise",
)
def case_36():
    class Port(nn.Softmax):
        def forward(self, x):
            terms = (x - x.amax(-1, keepdim=True)).exp()
            total = torch.zeros_like(terms[:, :1])
            for column in terms.split(1, -1):
                total = total + column
            return terms / total

    model = nn.Sequential(nn.Linear(8, 700), nn.Softmax(-1)).bfloat16()
    return sides(
        model,
        with_class(model, nn.Softmax, Port),
        0.1 * torch.randn(6, 8).bfloat16(),
        backward=False,
    )
