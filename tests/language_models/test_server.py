"""`compare_models` against servers on loopback: stand-ins that answer as vLLM and SGLang."""

import contextlib
import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from closecall import Error, compare_models
from closecall.language_models.server import KEY_VARIABLE, Server
from tests.language_models.tiny import PROMPT, model, tokenizer, verdicts, writing_letters

KEY = "sk-test-not-a-real-key"


@contextlib.contextmanager
def serving(answer):
    """`answer(path, body)` gives a status and a body. Yields the URL and the requests so far."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.path, self.headers.get("Authorization")))
            status, body = answer(self.path, json.loads(sent or "{}"))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def engine(module, words, owner="vllm", most=20, steps=8, in_batch=lambda ids: ids):
    def name(token, body):
        as_id = body.get("return_tokens_as_token_ids")
        return f"token_id:{token}" if as_id else words.decode([token])

    def choice(index, ids, body):
        tokens, tops = [], []
        for _ in range(steps):
            with torch.no_grad():
                logits = module(torch.tensor([ids])).logits[0, -1].float()
            values, best = (own.tolist() for own in logits.log_softmax(-1).topk(body["logprobs"]))
            ids = [*ids, best[0]]
            tokens.append(name(best[0], body))
            tops.append({name(t, body): value for t, value in zip(best, values, strict=True)})
        return {"index": index, "logprobs": {"tokens": tokens, "top_logprobs": tops}}

    def answer(path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "tiny", "owned_by": owner}]}
        if path == "/tokenize" and "messages" in body:
            made = words.apply_chat_template(body["messages"], add_generation_prompt=True)
            return 200, {"tokens": made["input_ids"]}
        if path == "/tokenize":
            return 200, {"tokens": words.encode(body["prompt"])}
        if body["logprobs"] > most:
            told = f"Requested sample logprobs of 20, which is greater than max allowed: {most}"
            return 400, {"error": {"message": told}}
        given = body["prompt"]
        rows = list(map(in_batch, given)) if isinstance(given[0], list) else [given]
        return 200, {"choices": [choice(*row, body) for row in enumerate(rows)][::-1]}

    return answer


@pytest.fixture(scope="module")
def reference():
    return writing_letters(), tokenizer()


def compared(reference, answer, **options):
    with serving(answer) as (url, _):
        report = compare_models(reference, url, prompts=PROMPT, **options)
    print(report)
    return report


@pytest.mark.parametrize(("owner", "most", "top"), [("vllm", 7, 5), ("sglang", 20, 20)])
def test_a_half_precision_server_passes(reference, owner, most, top):
    half = copy.deepcopy(reference[0]).bfloat16()
    report = compared(reference, engine(half, tokenizer(), owner, most))
    assert report.verdict == "rounding"
    assert f"top {top} log-probabilities" in report.to_dict()["summary"]
    assert list(verdicts(report)) == ["tokenizer", "chat template", "logits", "batch"]


@pytest.mark.slow
def test_faults_of_a_server(reference):
    module, words = reference
    rotary = {"rope_type": "default", "rope_theta": 500.0}
    other = model(rope_parameters=rotary)
    other.load_state_dict(module.state_dict())
    doubled = compared(reference, engine(module, tokenizer("<s> <s> $A")))
    assert "doubles the first token" in doubled.cause
    assert compared(reference, engine(other, words)).culprit.stage == "logits"
    padded = engine(module, words, in_batch=lambda ids: [1] * (16 - len(ids)) + ids)
    assert compared(reference, padded).culprit.stage == "batch"
    half = engine(copy.deepcopy(module).bfloat16(), words)
    assert compared(reference, half, precision="float32").verdict == "different"


def test_a_float16_server_is_held_to_float16(reference):
    report = compared(reference, engine(copy.deepcopy(reference[0]).half(), reference[1]))
    assert report.verdict == "rounding"
    assert "held to float16" in report.to_dict()["summary"]


def test_noise_that_would_hide_a_gross_fault_rules_out_a_pass(reference):
    sharp = copy.deepcopy(reference[0])
    sharp.lm_head.weight.data *= 4
    report = compared((sharp, reference[1]), engine(sharp, reference[1]), precision="int3")
    assert report.verdict == "inconclusive"
    assert "int3 noise could hide a bug" in str(report)


def test_what_a_server_does_not_show_cannot_pass(reference):
    sound = engine(*reference)
    for path, reply in (("/v1/completions", (200, {"choices": []})), ("/tokenize", (404, {}))):

        def answer(asked, body, path=path, reply=reply):
            return reply if asked == path else sound(asked, body)

        assert compared(reference, answer).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (401, {"error": {"message": f"Wrong key: {KEY}"}}, KEY_VARIABLE),
        (307, b"", "Redirects are not followed"),
        (200, b"<html>", "did not answer as"),
        (200, {"data": [{"id": "a"}, {"id": KEY}]}, "#MODEL"),
        (503, {"error": {"message": "Loading model"}}, "503.*Loading model"),
    ],
)
def test_errors_name_the_cause_and_never_the_key(monkeypatch, status, body, message):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with (
        serving(lambda *_: (status, body)) as (url, requests),
        pytest.raises(Error, match=message) as raised,
    ):
        Server(url)
    assert KEY not in str(raised.value)
    assert requests == [("/v1/models", f"Bearer {KEY}")]


def test_a_secret_in_the_url_is_refused_unseen():
    with serving(lambda *_: (200, {})) as (url, requests):
        for bad in (url.replace("//", f"//me:{KEY}@"), f"{url}?key={KEY}"):
            with pytest.raises(Error, match=KEY_VARIABLE) as raised:
                Server(bad)
            assert KEY not in str(raised.value)
    assert requests == []


def test_a_token_that_llama_server_leaves_out_ends_the_reply():
    def entry(token, sent, own):
        top = [{"id": token, "logprob": -0.1, "bytes": own}]
        return {"id": token, "logprob": -0.1, "bytes": sent, "top_logprobs": top}

    def answer(path, body):
        content = [entry(7, [65], [65]), entry(9, [195, 169], [169]), entry(7, [65], [65])]
        cards = {"data": [{"id": "tiny", "owned_by": "llamacpp"}]}
        return 200, cards | {"choices": [{"logprobs": {"content": content}}]}

    with serving(answer) as (url, _):
        (steps,) = Server(url).generate([[1]], 4)
    assert [step.token for step in steps] == [7]
