"""Rotary tables, masks, caches and norms inside attention."""

import copy

import torch
import torch.nn.functional as F

from benchmarks.public_faults.labels import fault, sides
from benchmarks.public_faults.models import (
    HEAD,
    HEADS,
    Attention,
    Decoder,
    angles,
    in_chunks,
    pretrained_like,
    rotate_half,
    tokens,
    with_class,
)

LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def decoders(port, original=Attention):
    model = Decoder()
    return with_class(model, Attention, original), with_class(model, Attention, port)


@fault(
    "hpcaitech/ColossalAI/pull/6429",
    ["Port.rotate"],
    "compute the second half of q from q, and the first half of k from k",
)
def case_01():
    class Port(Attention):
        def rotate(self, q, k, positions):
            cos, sin = angles(positions).cos(), angles(positions).sin()
            (q0, q1), (k0, k1) = q.chunk(2, -1), k.chunk(2, -1)
            new_q = torch.cat([q0 * cos - q1 * sin, k0 * sin + k1 * cos], -1)
            new_k = torch.cat([q0 * cos - q1 * sin, k0 * sin + k1 * cos], -1)
            return new_q, new_k

    return sides(*decoders(Port), tokens())


@fault(
    "raiyanyahya/how-to-train-your-gpt/pull/7",
    ["rotate_half", "Port.rotate"],
    "pair adjacent channels in the rotation, as the interleaved table does, not the two halves",
)
def case_02():
    def turn(x):
        return torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)

    class Original(Attention):
        def rotate(self, q, k, positions):
            table = angles(positions).repeat_interleave(2, -1)
            return tuple(t * table.cos() + turn(t) * table.sin() for t in (q, k))

    class Port(Attention):
        def rotate(self, q, k, positions):
            table = angles(positions).repeat_interleave(2, -1)
            return tuple(t * table.cos() + rotate_half(t) * table.sin() for t in (q, k))

    return sides(*decoders(Port, Original), tokens())


@fault(
    "labscommunity/cascadia/pull/69",
    ["Port.rotate", "rotate_half"],
    "rotate only the first rotary_dim channels and pass the rest through, not the whole head",
)
def case_03():
    class Original(Attention):
        def rotate(self, q, k, positions):
            table = angles(positions, 8).repeat(1, 2)

            def apply(x):
                part, rest = x[..., :8], x[..., 8:]
                return torch.cat([part * table.cos() + rotate_half(part) * table.sin(), rest], -1)

            return apply(q), apply(k)

    class Port(Attention):
        def rotate(self, q, k, positions):
            table = F.pad(angles(positions, 8), (0, HEAD // 2 - 4)).repeat(1, 2)
            return tuple(t * table.cos() + rotate_half(t) * table.sin() for t in (q, k))

    return sides(*decoders(Port, Original), tokens())


@fault(
    "Tencent/ncnn/issues/6833",
    ["Port.rotate"],
    "use the second half of cos and sin for the second half of each head",
)
def case_04():
    def grid(positions):
        return torch.cat([angles(positions // 4), angles(positions % 4)], -1)

    class Original(Attention):
        def rotate(self, q, k, positions):
            cos, sin = grid(positions).cos(), grid(positions).sin()
            return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin

    class Port(Attention):
        def rotate(self, q, k, positions):
            cos, sin = (t[:, : HEAD // 2] for t in (grid(positions).cos(), grid(positions).sin()))
            halves = (t.chunk(2, -1) for t in (q, k))
            return tuple(torch.cat([a * cos - b * sin, a * sin + b * cos], -1) for a, b in halves)

    return sides(*decoders(Port, Original), tokens(2, 16))


@fault(
    "pytorch/executorch/pull/21749",
    ["Port.attend"],
    "is_causal aligns top-left; give later chunks an explicit bottom-right causal mask",
)
def case_05():
    class Port(Attention):
        def attend(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)

    model, port = decoders(Port)
    return sides(model, in_chunks(port, [8, 6]), tokens(), backward=False)


@fault(
    "keras-team/keras-hub/pull/2862",
    ["Port.attend"],
    "build the ALiBi bias over the cache's length, not the query's",
)
def case_06():
    slopes = 2.0 ** -torch.arange(1, HEADS + 1)[:, None, None]

    class Original(Attention):
        def attend(self, q, k, v):
            bias = slopes * torch.arange(k.shape[2])
            future = torch.ones(q.shape[2], k.shape[2]).triu(1).bool()
            return (q @ k.mT / HEAD**0.5 + bias).masked_fill(future, -torch.inf).softmax(-1) @ v

    class Port(Attention):
        def attend(self, q, k, v):
            bias = slopes * torch.arange(q.shape[2])
            future = torch.ones(q.shape[2], k.shape[2]).triu(1 + k.shape[2] - q.shape[2]).bool()
            return (q @ k.mT / HEAD**0.5 + bias).masked_fill(future, -torch.inf).softmax(-1) @ v

    model, port = decoders(Port, Original)
    return sides(model, in_chunks(port, [10, 1, 1, 1, 1]), tokens(), backward=False)


@fault(
    "hyprstream/hyprstream/pull/1521",
    ["Port.attend"],
    "offset the tril of the causal mask by kv_len - q_len",
)
def case_07():
    class Port(Attention):
        def attend(self, q, k, v):
            scores = q @ k.mT / HEAD**0.5
            if q.shape[2] > 1:
                scores = scores + torch.ones(q.shape[2], k.shape[2]).tril().log()
            return scores.softmax(-1) @ v

    model, port = decoders(Port)
    return sides(in_chunks(model, [12, 1, 1]), in_chunks(port, [12, 2]), tokens(), backward=False)


@fault(
    "microsoft/onnxruntime/pull/25927",
    ["layers.0.self_attn", "local_attention"],
    "the window is one token too long: it must count the current token",
)
def case_08():
    from transformers import AttentionInterface

    def local_attention(module, query, key, value, attention_mask, scaling=None, **unused):
        distance = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
        visible = (distance >= 0) & (distance <= module.config.sliding_window)
        out = F.scaled_dot_product_attention(query, key, value, visible, scale=scaling)
        return out.transpose(1, 2).contiguous(), None

    model = pretrained_like("Mistral", sliding_window=6, use_cache=False, **LLAMA)
    port = copy.deepcopy(model)
    AttentionInterface.register("local", local_attention)
    port.set_attn_implementation("local")
    return sides(model, port, tokens())


@fault(
    "vllm-project/vllm-metal/pull/659",
    ["q_norm", "k_norm", "Port.prepare"],
    "apply the per-head norms to q and k",
)
def case_09():
    class Port(Attention):
        def prepare(self, q, k, positions):
            if hasattr(self, "query_norm"):
                q, k = self.query_norm(q), self.key_norm(k)
            return self.rotate(q, k, positions)

    return sides(*decoders(Port), tokens(), backward=False)


@fault(
    "vllm-project/vllm-metal/issues/660",
    ["0.attention.q_norm", "0.attention.k_norm", "Attention.prepare", "Attention.rotate"],
    "apply the q and k norms after the rotation, not before",
)
def case_10():
    class Original(Attention):
        def prepare(self, q, k, positions):
            q, k = self.rotate(q, k, positions)
            return self.q_norm(q), self.k_norm(k)

    return sides(*decoders(Attention, Original), tokens())


@fault(
    "OpenNMT/OpenNMT-py/pull/2532",
    ["layers.0.self_attn"],
    "pass the padding mask at every decoding step, not only the first",
)
def case_11():
    model = pretrained_like("Llama", **LLAMA)

    def alone(ids):
        return model(ids).logits[:, -2:]

    def served(ids):
        padded = F.pad(ids, (4, 0))
        cache = model(padded[:, :-2], attention_mask=padded[:, :-2] != 0).past_key_values
        steps = [model(token, past_key_values=cache).logits for token in padded[:, -2:].split(1, 1)]
        return torch.cat(steps, 1)

    return sides(alone, served, tokens(1, 9), backward=False)


@fault(
    "triton-inference-server/fastertransformer_backend/issues/53",
    ["h.0.attn"],
    "mask the padding in attention",
)
def case_12():
    model = pretrained_like(
        "GPTJ",
        n_embd=32,
        n_layer=2,
        n_head=2,
        rotary_dim=8,
        n_positions=32,
        initializer_range=0.1,
        bos_token_id=0,
        eos_token_id=0,
    )

    def alone(short, long):
        return model(short).logits[0]

    def batched(short, long):
        return model(torch.cat([F.pad(short, (5, 0)), long])).logits[0, 5:]

    return sides(alone, batched, tokens(1, 7), tokens(1, 12), backward=False)


@fault(
    "huggingface/transformers/pull/46773",
    ["layers.0.mixer"],
    "zero the padded positions before the convolution and the scan, also for a batch of one",
)
def case_13():
    model = pretrained_like(
        "Mamba2",
        hidden_size=32,
        num_heads=4,
        head_dim=16,
        state_size=8,
        n_groups=1,
        num_hidden_layers=2,
        chunk_size=8,
    )

    def alone(ids):
        return model(ids, use_cache=False).logits

    def padded(ids):
        ids = F.pad(ids, (3, 0))
        mask = (ids != 0).long() if len(ids) > 1 else None
        return model(ids, attention_mask=mask, use_cache=False).logits[:, 3:]

    return sides(alone, padded, tokens(1, 10), backward=False)


@fault(
    "huggingface/text-embeddings-inference/pull/646",
    ["pooled"],
    "pool the last real token of each row, not the last position",
)
def case_14():
    model = Decoder()

    def alone(short, long):
        return F.normalize(torch.cat([model(ids)[:, -1] for ids in (short, long)]))

    def pooled(short, long):
        hidden = model(torch.cat([F.pad(short, (0, 4)), long]))
        return F.normalize(hidden[:, -1])

    return sides(alone, pooled, tokens(1, 7), tokens(1, 11), backward=False)
