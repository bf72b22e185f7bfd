"""`compare_models` against files that another runtime runs."""

import pytest
import torch

from closecall import compare_models
from tests.language_models.tiny import PROMPT, model, tokenizer, verdicts

pytestmark = pytest.mark.slow


class Exported(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, attention_mask, position_ids=None):
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids}
        return self.inner(input_ids, use_cache=False, **inputs).logits


@pytest.mark.parametrize("with_positions", [True, False])
def test_an_onnx_export_needs_positions_for_left_padding(tmp_path, with_positions):
    module, path = model("GPT2", "LMHeadModel", attn_implementation="eager"), tmp_path / "m.onnx"
    ids = torch.arange(10).reshape(2, 5)
    inputs = (ids, torch.ones_like(ids), ids % 5)[: 2 + with_positions]
    axes = [{0: "batch", 1: "tokens"}] * len(inputs)
    torch.onnx.export(Exported(module).eval(), inputs, path, dynamic_shapes=axes, verbose=False)
    report = compare_models((module, tokenizer()), path, prompts=PROMPT)
    print(report)
    assert verdicts(report)["logits"] == "rounding"
    assert report.passed == with_positions
    assert with_positions or "positions count the padding" in report.cause


class Encoder(torch.nn.Module):
    def __init__(self, inner, fault):
        super().__init__()
        self.inner, self.fault = inner, fault

    def forward(self, input_ids, attention_mask, token_type_ids):
        segments = token_type_ids * (self.fault != "segments")
        hidden, pooled = self.inner(input_ids, attention_mask, segments).to_tuple()
        return hidden, pooled.relu() if self.fault == "pooler" else pooled


@pytest.mark.parametrize(
    ("fault", "second", "verdict"),
    [
        (None, "result_1", "rounding"),
        ("pooler", "result_1", "different"),
        ("segments", "pooler_output", "different"),
        (None, "sentence_embedding", "inconclusive"),
    ],
)
def test_an_exported_encoder(tmp_path, fault, second, verdict):
    module, path = model("Bert", "Model", attn_implementation="eager"), tmp_path / "m.onnx"
    ids = torch.arange(10).reshape(2, 5)
    torch.onnx.export(
        Encoder(module, fault).eval(),
        (ids, torch.ones_like(ids), ids % 2),
        path,
        dynamic_shapes=[{0: "batch", 1: "tokens"}] * 3,
        output_names=["hidden", second],
        verbose=False,
    )
    report = compare_models((module, tokenizer()), path, prompts=PROMPT)
    assert report.verdict == verdict, report
