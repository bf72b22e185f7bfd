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
