"""`compare_models` against llama.cpp: a GGUF file, and a real llama-server on loopback."""

import contextlib
import http.client
import shutil
import socket
import subprocess
import time

import pytest

from closecall import Error, compare_models
from closecall.language_models.server import KEY_VARIABLE
from tests.language_models import tiny
from tests.language_models.tiny import PROMPT, verdicts

pytestmark = pytest.mark.slow

KEY = "a-key-for-this-test"


@pytest.fixture(scope="module")
def reference():
    return tiny.writing_letters(hidden_size=64), tiny.with_start_in_template()


@pytest.mark.parametrize(
    ("changes", "check", "cause"),
    [
        ({"quantised": True}, None, None),
        ({"rope_freq_base": 500.0}, "settings", "llama.rope.freq_base changed"),
        ({"add_bos_token": False}, "tokenizer", "only the reference adds '<s>'"),
        ({"chat_template": tiny.TEMPLATE.replace("\n", " ")}, "chat template", "template writes"),
    ],
    ids=["sound Q8_0", "rotary base", "start token", "template"],
)
def test_a_gguf_file(reference, tmp_path, changes, check, cause):
    pytest.importorskip("llama_cpp")
    path = tiny.as_gguf(tmp_path / "tiny.gguf", *reference, **changes)
    report = compare_models(reference, path, prompts=PROMPT)
    print(report)
    assert list(verdicts(report))[:5] == [
        "settings",
        "tokenizer",
        "chat template",
        "weights",
        "logits",
    ]
    assert report.verdict == ("different" if check else "rounding")
    assert not check or (report.culprit.stage == check and cause in report.cause)


@contextlib.contextmanager
def llama_server(path, *flags):
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on the path")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    with subprocess.Popen([*command, "--jinja", "--api-key", KEY, *flags]) as process:
        try:
            for _ in range(600):
                assert process.poll() is None
                connection = http.client.HTTPConnection("127.0.0.1", port)
                with contextlib.suppress(OSError), contextlib.closing(connection):
                    connection.request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_real_llama_server(reference, tmp_path, monkeypatch):
    path = tiny.as_gguf(tmp_path / "tiny.gguf", *reference)
    with llama_server(path) as url:
        monkeypatch.delenv(KEY_VARIABLE, raising=False)
        with pytest.raises(Error, match=KEY_VARIABLE):
            compare_models(reference, url, prompts=PROMPT)
        monkeypatch.setenv(KEY_VARIABLE, KEY)
        report = compare_models(reference, url, prompts=PROMPT)
    assert report.verdict == "rounding", report
    report.save(tmp_path / "report.html")
    assert KEY not in (tmp_path / "report.html").read_text() + str(report.to_dict())
    with llama_server(path, "--rope-freq-base", "500") as url:
        assert compare_models(reference, url, prompts=PROMPT).culprit.stage == "logits"
