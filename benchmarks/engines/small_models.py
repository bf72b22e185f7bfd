"""Small models with random weights, written as GGUF files without llama.cpp's converter."""

import ctypes

import gguf
import torch
import transformers

# A row must be a multiple of 256 long for the K types.
WIDTH, HEADS, WORDS = 256, 4, 320
_COMMON = {
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 3,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "vocab_size": WORDS,
    "rms_norm_eps": 1e-5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH}
# By GGUF's name for the architecture.
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_COMMON, tie_word_embeddings=True),
    "qwen2": lambda: transformers.Qwen2Config(**_COMMON),
    "qwen3moe": lambda: transformers.Qwen3MoeConfig(**_COMMON, **_EXPERTS, norm_topk_prob=True),
    "phi3": lambda: transformers.Phi3Config(**_COMMON),
    "gemma": lambda: transformers.GemmaConfig(**_COMMON, head_dim=WIDTH // HEADS),
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=WIDTH,
        n_layer=3,
        n_head=HEADS,
        n_positions=128,
        vocab_size=WORDS,
        bos_token_id=1,
        eos_token_id=2,
    ),
}


@torch.no_grad()
def build(architecture, seed=0):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[architecture]()).eval()
    # As initialised, norms do nothing, biases are zero and attention is flat.
    for weight in model.parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.ndim == 1 else 0.05)
    return model


def write(model, architecture, path):
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("none")
    if architecture == "gpt2":
        writer.add_feed_forward_length(4 * WIDTH)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if architecture == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    for name, tensor in _tensors(model, architecture):
        writer.add_tensor(name, tensor.detach().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantise(source, kind, path):
    """With llama.cpp's own quantiser. `kind` is a name such as Q4_K_M."""
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"], 1
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot quantise {source} to {kind}")
    return path


def _tensors(model, architecture):
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, model.config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if ".experts." in name:
            block, parts = name.split(".")[2], name.split(".")[-1].split("_")[:-1]
            for part, values in zip(parts, tensor.chunk(len(parts), 1), strict=True):
                yield f"blk.{block}.ffn_{part}_exps.weight", values
            continue
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.view(-1, 2, WIDTH // HEADS // 2, WIDTH).transpose(1, 2).flatten(0, 2)
        elif architecture == "gemma" and "norm" in name:
            tensor = tensor + 1
        elif architecture == "gpt2" and ".h." in name and tensor.ndim == 2:
            tensor = tensor.T
        yield names.get_name(name, (".weight", ".bias")), tensor
