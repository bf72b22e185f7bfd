"""Fine-tunes a tiny Llama with LoRA, through the Hugging Face Trainer. Options are name=value."""

import sys

import peft
import torch
import transformers

options = dict(argument.split("=") for argument in sys.argv[1:])
option = options.get
half, parts = option("dtype") == "bfloat16", int(option("accumulate", 1))

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=1,
    num_attention_heads=2,
    rms_norm_eps=float(option("eps", 1e-5)),
    hidden_act=option("activation", "silu"),
    attn_implementation=option("attention", "sdpa"),
    pad_token_id=0,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if half else torch.float32)
lora = peft.LoraConfig(
    task_type="CAUSAL_LM",
    r=4,
    lora_alpha=int(option("alpha", 8)),
    lora_dropout=float(option("dropout", 0)),
    target_modules=["q_proj", "v_proj"],
)
model = peft.get_peft_model(model, lora)
for name, weight in model.named_parameters():
    if option("freeze", "no name") in name:
        weight.requires_grad_(False)

samples = [torch.randint(1, 96, (int(n),)).tolist() for n in torch.randint(5, 20, (64,))]
dataset = [{"input_ids": sample} for sample in samples]


def collate(rows):
    rows, multiple = [row["input_ids"] for row in rows], int(option("pad_to", 1))
    length = -(-max(map(len, rows)) // multiple) * multiple

    def padded(row, filler):
        padding = [filler] * (length - len(row))
        return padding + row if option("side") == "left" else row + padding

    ignored = int(option("label_padding", -100))
    return {
        "input_ids": torch.tensor([padded(row, 0) for row in rows]),
        "attention_mask": torch.tensor([padded([1] * len(row), 0) for row in rows]),
        "labels": torch.tensor([padded([-100, -100, *row[2:]], ignored) for row in rows]),
    }


arguments = transformers.TrainingArguments(
    output_dir=option("output", "unused"),
    use_cpu=True,
    bf16=half,
    max_steps=40,
    per_device_train_batch_size=8 // parts,
    gradient_accumulation_steps=parts,
    learning_rate=float(option("lr", 1e-2)),
    weight_decay=float(option("decay", 0.01)),
    max_grad_norm=float(option("clip", 1.0)),
    lr_scheduler_type=option("schedule", "linear"),
    warmup_steps=int(option("warmup", 0)),
    optim=option("optim", "adamw_torch"),
    gradient_checkpointing="checkpointing" in options,
    eval_strategy="steps" if "evaluate" in options else "no",
    eval_steps=2,
    eval_on_start="evaluate" in options,
    save_strategy="steps" if "output" in options else "no",
    save_steps=2,
    save_only_model="only_model" in options,
    ignore_data_skip="restart_data" in options,
    logging_steps=int(option("log", 100)),
    report_to="none",
    disable_tqdm=True,
)
trainer = transformers.Trainer(
    model, arguments, data_collator=collate, train_dataset=dataset, eval_dataset=dataset[:48]
)
if "mean_of_means" in options:
    # As the Trainer did before it counted the tokens of a whole step.
    trainer.model_accepts_loss_kwargs = False
trainer.train(resume_from_checkpoint=option("resume") and f"{option('resume')}/checkpoint-2")
