"""The changes that are tried on each script, and where each fault should be placed."""

from typing import NamedTuple


class Case(NamedTuple):
    name: str
    script: str
    # The script's options. `ranks=N` launches N ranks, and `--skip=N` goes to `closecall record`.
    reference: str
    candidate: str
    # For a fault: the culprit's phase, and words that its place, cause or first line must have.
    phase: str | None = None
    words: str = ""


def _of(script: str, *rows: tuple[str, ...]) -> list[Case]:
    return [Case(f"{script}: {name}", script, *rest) for name, *rest in rows]


_SAVED, _DROPOUT = "output=saved --steps=4", "dropout=0.1"
_TRAINER = _of(
    "trainer",
    ("4 micro-batches", "", "accumulate=4"),
    ("padded to a multiple of 16", "", "pad_to=16"),
    ("padded on the left", "", "side=left"),
    ("eager attention", "", "attention=eager"),
    ("gradient checkpointing", "", "checkpointing=1"),
    ("fused AdamW", "", "optim=adamw_torch_fused"),
    ("evaluation on start, and logging", "", "evaluate=1 log=1"),
    ("resumed", f"{_DROPOUT} {_SAVED}", f"{_DROPOUT} resume=saved"),
    ("mean of means", "", "accumulate=4 mean_of_means=1", "forward", "nll_loss"),
    ("norm epsilon", "", "eps=1e-6", "forward", "input_layernorm"),
    ("GELU for SiLU, with micro-batches", "", "activation=gelu accumulate=2", "forward", "mlp"),
    ("padding in the labels", "", "label_padding=0", "state", "labels"),
    ("learning rate, after evaluation", "", "lr=1.1e-2 evaluate=1", "update", "lr"),
    ("no weight decay", "", "decay=0", "update", "weight_decay"),
    ("frozen adapter", "", "freeze=v_proj.lora_B", "backward", "v_proj.lora_B"),
    ("cosine after the warm-up", "warmup=8", "warmup=8 schedule=cosine", "update", "schedule"),
    (
        *("resumed at the first batch", f"{_DROPOUT} {_SAVED}"),
        *(f"{_DROPOUT} resume=saved restart_data=1", "state", "place in the data"),
    ),
    (
        *("resumed from the model alone", "output=bare only_model=1 --steps=4"),
        *("resume=bare", "update", "optimizer's state"),
    ),
)
_CLASSIFIER = _of(
    "classifier",
    ("4 micro-batches", "", "accumulate=4"),
    ("no sanity check", "", "sanity=0"),
    ("foreach SGD and a ReLU in place", "", "foreach=1 inplace=1"),
    ("channels last", "", "channels_last=1"),
    ("loss spelled out", "", "spelled_loss=1"),
    ("pooling before the ReLU", "", "pool_first=1"),
    ("schedule as a lambda", "", "lambda=1"),
    ("a loader worker", "", "workers=1"),
    ("resumed", _SAVED, "resume=saved"),
    ("norm epsilon", "", "eps=1e-6", "forward", "features.1"),
    ("leaky ReLU", "", "leaky=1", "forward", "features.2"),
    ("reflected padding", "", "padding=reflect", "forward", "features.0"),
    ("label smoothing", "", "smoothing=0.01", "forward", "training_step"),
    ("detached features", "", "detach=1", "backward", ""),
    ("other mean of the images", "", "mean=0.48", "state", "inputs"),
    ("momentum", "", "momentum=0.89", "update", "momentum"),
    ("clipping", "", "clip=0.5", "update", ""),
    ("rate halves later", "", "every=120", "update", "step_size"),
    (
        *("resumed without the random state", f"{_DROPOUT} output=drawn --steps=4"),
        *(f"{_DROPOUT} resume=drawn", "state", "random state"),
    ),
)
_RANKS = _of(
    "ranks",
    ("DDP", "", "ranks=2"),
    ("DDP with 2 micro-batches", "", "ranks=2 accumulate=2"),
    ("DDP with bucket views", "ranks=2", "ranks=2 bucket_view=1"),
    ("FSDP2", "", "ranks=2 strategy=fsdp"),
    ("all-reduce by hand", "ranks=2", "ranks=2 strategy=mean"),
    ("loss scaled by 1024", "", "loss_scale=1024"),
    ("compiled", "", "compile=aot_eager"),
    ("resumed on 2 ranks", "output=saved --skip=2", "ranks=2 resume=saved"),
    ("foreach AdamW, from step 10", "--skip=10", "foreach=1 --skip=10"),
    ("gradients summed", "", "ranks=2 strategy=sum", "update", ""),
    ("no all-reduce", "", "ranks=2 strategy=none", "backward", ""),
    ("same samples on each rank", "", "ranks=2 same_data=1", "state", "inputs"),
    ("epsilon on one rank", "ranks=2", "ranks=2 eps_on_rank_1=1e-6", "forward", "norm"),
    ("loss not divided", "", "accumulate=4 undivided=1", "forward", "loss"),
    ("cleared at each micro-batch", "", "accumulate=4 clear_each=1", "backward", ""),
    ("never cleared", "", "never_clear=1", "backward", ""),
    ("tanh GELU from step 11", "--skip=10", "tanh_from=11 --skip=10", "forward", "mlp.1"),
    (
        *("resumed from the model alone", "output=saved --skip=2"),
        *("resume=saved only_model=1", "update", "optimizer's state"),
    ),
)
CASES = (*_TRAINER, *_CLASSIFIER, *_RANKS)
