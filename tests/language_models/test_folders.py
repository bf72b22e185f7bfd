"""`compare_models` on models that transformers runs."""

import copy
import json
import re
import shutil

import pytest
import torch
from typer.testing import CliRunner

from closecall import Error, compare_models
from closecall.cli import app
from tests.language_models import tiny
from tests.language_models.tiny import PROMPT, edit, model, saved, tokenizer, verdicts

CHECKS = ["settings", "tokenizer", "chat template", "weights", "logits", "cache", "batch"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"))


def compared(reference, candidate, **options):
    report = compare_models(reference, candidate, **{"prompts": PROMPT} | options)
    print(report)
    return report


def assert_fails(report, check, cause):
    assert (report.verdict, report.culprit.stage) == ("different", check)
    assert cause in report.cause


def test_half_precision_passes_from_the_command_line(base, tmp_path):
    page = tmp_path / "report.html"
    flags = ["--dtype", "float32", "--dtype", "bfloat16", "--json", "-o", str(page)]
    prompt = ["--prompt", "<script>alert(1)</script> 你好\x1b"]
    done = CliRunner().invoke(app, ["models", str(base), str(base), *flags, *prompt])
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert report["verdict"] == "rounding"
    assert [row[0] for row in report["tables"][0]["rows"]] == CHECKS
    assert 0 < report["damage"]["kl"] < 2 * report["damage"]["expected_kl"]
    passage = re.search(r'<p class="passage">(.*?)</p>', page.read_text())[1]
    text = re.sub(r"<[^>]*>", "", passage)
    assert text.startswith(r"&lt;s&gt;&lt;script&gt;alert(1)&lt;/script&gt; 你好\x1b")
    assert 'class="s8' in passage


@pytest.mark.slow
def test_a_copy_is_identical_and_another_kernel_rounds(base):
    assert compared(base, base, prompts=None).verdict == "identical"
    assert compared(base, base, attention=("sdpa", "eager")).verdict == "rounding"


@pytest.mark.slow
def test_a_changed_setting_is_named_before_its_effect(base, tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 500.0}
    report = compared(base, saved(tmp_path, model(rope_parameters=rotary)))
    assert_fails(report, "settings", "rope_theta changed from 10000.0 to 500.0")
    assert verdicts(report)["logits"] == "different"
    assert report.to_dict()["fork"]["near_tie"] is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "cause"),
    [("<s> <s> $A", "candidate doubles the first token, '<s>'"), ("$A", "only the reference adds")],
)
def test_the_first_token(base, tmp_path, start, cause):
    assert_fails(compared(base, saved(tmp_path, words=tokenizer(start))), "tokenizer", cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (tiny.TEMPLATE.replace("assistant\n", "assistant:"), "template writes '\\n'"),
        (tiny.TEMPLATE.replace("m.content", "m.content | trim"), "user, assistant, user"),
        (tiny.TEMPLATE + "{% if tools %}Use them.{% endif %}", "chat_template changed"),
        (None, "has no chat template"),
    ],
    ids=["wording", "later turn", "branch that is not reached", "missing"],
)
def test_a_changed_chat_template(base, tmp_path, template, cause):
    words = tokenizer()
    words.chat_template = template
    assert_fails(compared(base, saved(tmp_path, words=words)), "chat template", cause)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "dtype", "cause"),
    [
        (1, "float32", None),
        (1, "bfloat16", None),
        (0.25, "float32", "without its scale"),
        (2, "bfloat16", "twice"),
        (0, "float32", "not merged"),
    ],
)
def test_an_adapter_against_its_merged_form(base, tmp_path, factor, dtype, cause):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False, target_modules=["q_proj"])
    inner = type(model()).from_pretrained(base, dtype=dtype)
    adapted = peft.get_peft_model(inner, config)
    adapted.save_pretrained(tmp_path / "adapter")
    inner.model.layers[0].self_attn.q_proj.scaling["default"] *= factor
    merged = saved(tmp_path / "merged", adapted.merge_and_unload())
    report = compared(tmp_path / "adapter", merged, dtype=dtype)
    if cause:
        assert_fails(report, "weights", cause)
    else:
        assert report.verdict == "rounding"


OWN_CODE = """
from transformers import GPT2LMHeadModel

class Port(GPT2LMHeadModel):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **others):
        {}
        return super().forward(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, **others
        )
"""


def with_own_code(folder, line):
    saved(folder, model("GPT2", "LMHeadModel"))
    (folder / "port.py").write_text(OWN_CODE.format(line))
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "port.Port"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "check", "cause"),
    [
        ("position_ids = None", "batch", "positions count the padding"),
        ("attention_mask = None", "batch", "the padding is attended to"),
        ("if input_ids.shape[1] == 1: position_ids = position_ids - 1", "cache", ""),
    ],
    ids=["positions", "mask", "cache"],
)
def test_faults_that_a_single_full_pass_hides(tmp_path, monkeypatch, line, check, cause):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    sound = saved(tmp_path / "sound", model("GPT2", "LMHeadModel"))
    faulty = with_own_code(tmp_path / f"port_{len(line)}", line)
    assert_fails(compared(sound, faulty, trust=True), check, cause)
    assert compared(faulty, sound, trust=True).culprit.stage == check


@pytest.mark.slow
def test_a_models_own_code_needs_trust(tmp_path):
    folder = with_own_code(tmp_path, "raise SystemExit")
    (folder / "port.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    report = compared(folder, folder)
    assert report.verdict == "inconclusive"
    assert "--trust" in str(report)
    edit(folder / "config.json", model_type="port", auto_map={"AutoConfig": "port.Config"})
    with pytest.raises(Error, match="--trust"):
        compared(folder, folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_the_long_prompt_passes_a_sliding_window():
    windowed, faulty = (model("Mistral", sliding_window=60) for _ in range(2))
    words = tokenizer()
    assert "past sliding_window at 60" in str(compared((windowed, words), (faulty, words)))

    def without_the_mask(module, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    faulty.model.layers[0].self_attn.register_forward_pre_hook(without_the_mask, with_kwargs=True)
    report = compared((windowed, words), (faulty, words))
    assert (report.verdict, report.culprit.stage) == ("different", "logits")
    assert "on the long prompt" in report.notes[0]
    wide = model("Mistral", sliding_window=100_000), words
    assert "Not reached: sliding_window past 100,000" in compared(wide, wide).to_dict()["summary"]


@pytest.mark.slow
def test_text_encoders(tmp_path):
    folder = saved(tmp_path, model("Bert", "Model"))
    report = compared(folder, folder, attention=("eager", "sdpa"))
    assert report.verdict == "rounding"
    assert list(verdicts(report)) == [check for check in CHECKS if check != "cache"]


@pytest.mark.slow
@pytest.mark.parametrize("head", ["Model", "ForQuestionAnswering", "ForSequenceClassification"])
def test_every_result_of_an_encoder_is_compared(head):
    encoder, words = model("Bert", head), tokenizer()
    assert compared((encoder, words), (copy.deepcopy(encoder), words)).verdict == "identical"
    other = copy.deepcopy(encoder)
    last = [module for module in other.modules() if isinstance(module, torch.nn.Linear)][-1]
    last.register_forward_hook(lambda _, __, out: torch.cat([out[..., :-1], -out[..., -1:]], -1))
    assert verdicts(compared((encoder, words), (other, words)))["logits"] == "different"


@pytest.mark.slow
def test_an_encoder_that_ignores_the_second_segment():
    encoder, words = model("Bert", "Model"), tokenizer()
    other = copy.deepcopy(encoder)
    other.embeddings.token_type_embeddings.register_forward_pre_hook(lambda _, args: args[0] * 0)
    assert verdicts(compared((encoder, words), (other, words)))["logits"] == "different"


@pytest.mark.slow
def test_the_pooling_of_sentence_transformers(tmp_path):
    from huggingface_hub import snapshot_download
    from safetensors.torch import save_file

    name = "sentence-transformers/all-MiniLM-L6-v2"
    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = shutil.copytree(snapshot_download(name, allow_patterns=patterns), tmp_path / "a")
    assert verdicts(compared(name, folder))["pooling"] == "identical"
    edit(folder / "1_Pooling/config.json", pooling_mode_cls_token=True)
    assert_fails(compared(name, folder), "pooling", "pooling_mode_cls_token")
    for seed in (0, 1):
        own = saved(tmp_path / str(seed), model("Bert", "Model"))
        (own / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
        (own / "2_Dense").mkdir()
        save_file({"linear.weight": torch.eye(8) + seed}, own / "2_Dense/model.safetensors")
    assert compared(tmp_path / "0", tmp_path / "1").culprit.stage == "pooling"
    (tmp_path / "1/modules.json").unlink()
    assert "Not compared: the pooling" in str(compared(tmp_path / "0", tmp_path / "1"))


@pytest.mark.slow
def test_an_adapter_that_was_merged_in_half_precision(tmp_path):
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False, target_modules=["q_proj"])
    inner = type(model()).from_pretrained(saved(tmp_path / "base", model().bfloat16()))
    adapted = peft.get_peft_model(inner, config)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = saved(tmp_path / "merged", adapted.bfloat16().merge_and_unload())
    assert verdicts(compared(tmp_path / "adapter", merged))["weights"] == "rounding"


@pytest.mark.slow
def test_a_quantised_checkpoint(base, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    config = TorchAoConfig(Int8WeightOnlyConfig())
    small = type(model()).from_pretrained(base, quantization_config=config)
    report = compared(base, saved(tmp_path, small))
    assert report.verdict == "rounding"
    assert report.to_dict()["damage"]["expected_kl"] > 0


@pytest.mark.slow
def test_weights_that_transformers_only_warns_about(base, tmp_path):
    from safetensors.torch import load_file, save_file

    file = saved(tmp_path) / "model.safetensors"
    tensors = load_file(file)
    save_file({n: t for n, t in tensors.items() if n != "model.norm.weight"}, tmp_path / "less")
    (tmp_path / "less").replace(file)
    assert_fails(compared(base, tmp_path), "weights", "lacks model.norm.weight")
    assert compared(tmp_path, tmp_path).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": [""]}, "empty"),
        ({"prompts": "x" * 3000}, "3,001 tokens"),
        ({"dtype": "int8"}, "Choose from"),
        ({"dtype": ["float32"] * 3}, "3 values"),
        ({"device": "nowhere"}, "cannot be used"),
        ({"attention": "someone/kernel"}, "--trust"),
        ({"candidate": "./no/such/folder"}, "no folder and no hub id"),
        ({"candidate": "missing.onnx"}, "no file"),
        ({"candidate": torch.nn.Identity()}, "use compare"),
    ],
)
def test_bad_input(base, options, message):
    with pytest.raises(Error, match=message):
        compare_models(**{"reference": base, "candidate": base} | options)
