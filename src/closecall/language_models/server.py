"""A client for an OpenAI-compatible server. It follows no redirect and uses no proxy."""

import http.client
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from closecall.types.errors import Error
from closecall.types.wording import some

KEY_VARIABLE = "CLOSECALL_API_KEY"
# Long enough for a long prompt on a processor.
_TIMEOUT_SECONDS = 600
# Real replies are well under a megabyte.
_MOST_BYTES = 2**26
_REASON_SHOWN = 200
# vLLM allows 20 unless it is started with --max-logprobs, and OpenAI's own API 5.
_TOP_COUNTS = (20, 5, 1)


class Step(NamedTuple):
    """One generated token. A token is its id, or its text where the server gives no ids."""

    token: int | str
    top: dict[int | str, float]


class _Meta(msgspec.Struct):
    n_params: int = 0
    size: int = 0


class _Card(msgspec.Struct):
    id: str
    owned_by: str | None = None
    meta: _Meta | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


class _Tokens(msgspec.Struct):
    tokens: list[Annotated[int, msgspec.Meta(ge=0)]]


class _Rendered(msgspec.Struct):
    prompt: str


class _Entry(msgspec.Struct):
    id: int
    logprob: float
    bytes: list[int] = []
    top_logprobs: list["_Entry"] = []


class _Logprobs(msgspec.Struct):
    # llama-server fills in `content`. vLLM and SGLang fill in the other two.
    content: list[_Entry] = []
    tokens: list[str] = []
    top_logprobs: list[dict[str, float] | None] = []


class _Choice(msgspec.Struct):
    index: int = 0
    logprobs: _Logprobs | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class Refused(Error):
    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


def is_url(given: object) -> bool:
    return isinstance(given, str) and given.lower().startswith(("http://", "https://"))


class Server:
    """`url` is its root or its /v1. After a `#` it may name one of several models."""

    def __init__(self, url: str) -> None:
        try:
            self._parts = parts = urlsplit(url)
            self._port = parts.port
        except ValueError:
            raise Error(
                "The server's URL is malformed. Give one such as http://localhost:8080."
            ) from None
        if "@" in parts.netloc or parts.query or not parts.hostname:
            raise Error(
                "The server's URL must have a host, and no password or query. "
                f"Put an API key into the environment, as {KEY_VARIABLE}."
            )
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise Error(
                f"{KEY_VARIABLE} holds spaces or other than ASCII. Set it to the key alone."
            )
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self.name = f"{parts.scheme}://{parts.netloc}{self._root}"
        cards = self._ask("/v1/models", None, _Cards).data
        chosen = [card for card in cards if parts.fragment in ("", card.id)]
        if len(chosen) != 1:
            served = self._scrubbed(some(card.id for card in cards)) or "no model"
            raise Error(f"{self.name} serves {served}. Name one, as in {self.name}#MODEL.")
        self._model, self._owner = chosen[0].id, chosen[0].owned_by
        meta = chosen[0].meta or _Meta()
        # Only llama-server tells how large its model is.
        self.bits_per_weight = 8 * meta.size / meta.n_params if meta.n_params > 0 else None
        self._top_counts = list(_TOP_COUNTS)

    def tokenize(self, text: str) -> list[int]:
        if self._owner == "llamacpp":
            return self._tokens({"content": text, "add_special": True})
        return self._tokens({"prompt": text})

    def chat_tokens(self, messages: list[dict[str, str]]) -> list[int]:
        if self._owner != "llamacpp":
            return self._tokens({"messages": messages})
        # Its chat endpoint takes these two steps as well.
        body = {"model": self._model, "messages": messages}
        return self.tokenize(self._ask("/apply-template", body, _Rendered).prompt)

    def _tokens(self, body: dict[str, Any]) -> list[int]:
        reply: _Tokens = self._ask("/tokenize", {"model": self._model, **body}, _Tokens)
        return reply.tokens

    def generate(self, prompts: Sequence[list[int]], steps: int) -> list[list[Step]]:
        """Greedily, in one request. A reply is shorter if the model ends its text."""
        body = {
            "model": self._model,
            "prompt": list(prompts) if len(prompts) > 1 else prompts[0],
            "max_tokens": steps,
            "temperature": 0,
            "logprobs": self._top_counts[0],
        }
        if self._owner == "llamacpp":
            body["cache_prompt"] = False
        elif self._owner == "vllm":
            body["return_tokens_as_token_ids"] = True
        try:
            # Older builds of llama-server answer a batch with a list of completions.
            reply = self._ask("/v1/completions", body, _Completion | list[_Completion])
        except Refused as refusal:
            if "logprobs" not in refusal.reason or len(self._top_counts) == 1:
                raise
            del self._top_counts[0]
            return self.generate(prompts, steps)
        parts = reply if isinstance(reply, list) else [reply]
        choices = (choice for part in parts for choice in part.choices)
        found = {choice.index: choice.logprobs or _Logprobs() for choice in choices}
        return [_steps(found.get(index, _Logprobs()))[:steps] for index in range(len(prompts))]

    def _ask(self, path: str, body: Any, kind: Any) -> Any:
        secure = self._parts.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        url = self.name + path
        try:
            connection = connect(str(self._parts.hostname), self._port, timeout=_TIMEOUT_SECONDS)
            try:
                sent = None if body is None else msgspec.json.encode(body)
                connection.request("POST" if sent else "GET", self._root + path, sent, headers)
                reply = connection.getresponse()
                data = reply.read(_MOST_BYTES)
            finally:
                connection.close()
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            reason = self._scrubbed(str(error))
            raise Error(f"Cannot reach {url}: {reason}. Check that the server is up.") from None
        if reply.status != http.client.OK:
            reason = self._scrubbed(data.decode(errors="replace"))
            message = f"{url} answered {reply.status} {reason}".strip().rstrip(".")
            raise Refused(f"{message}. {_advice(reply.status)}", reply.status, reason)
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise Error(
                f"{url} did not answer as llama-server, vLLM and SGLang do: "
                f"{self._scrubbed(str(error))}. Check the URL."
            ) from None

    def _scrubbed(self, text: str) -> str:
        """A server may quote the key that it rejects."""
        for form in (self._key, msgspec.json.encode(self._key).decode()[1:-1]) if self._key else ():
            text = text.replace(form, "[key]")
        return " ".join(text.split())[:_REASON_SHOWN]


def _advice(status: int) -> str:
    if status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
        return f"Put its API key into the environment, as {KEY_VARIABLE}."
    if http.client.MULTIPLE_CHOICES <= status < http.client.BAD_REQUEST:
        return "Redirects are not followed. Give the URL that it leads to, if you mean that one."
    return "Check the URL, and the server's log."


def _steps(logprobs: _Logprobs) -> list[Step]:
    steps = []
    for entry in logprobs.content:
        # llama-server leaves out a token that ends inside a character, and gives its bytes to the
        # next one. From there on, the tokens that it has read are not known.
        own = next((top for top in entry.top_logprobs if top.id == entry.id), None)
        if own is None or len(entry.bytes) > len(own.bytes):
            break
        steps.append(Step(entry.id, {top.id: top.logprob for top in entry.top_logprobs}))
    for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=False):
        if not top:
            break
        steps.append(Step(_token(token), {_token(name): value for name, value in top.items()}))
    return steps


def _token(name: str) -> int | str:
    return int(found[1]) if (found := re.fullmatch(r"token_id:([0-9]{1,9})", name)) else name
