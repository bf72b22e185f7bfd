"""In a worker: llama.cpp's own tokenizer for a GGUF file. It aborts on text that it cannot take."""

from collections.abc import Callable

import llama_cpp
import numpy as np

from closecall.workers.packing import Array


def tokenizer(path: str) -> Callable[..., list[Array]]:
    """From texts, as arrays of UTF-8, to ids. It adds what llama.cpp's programs add."""
    model = llama_cpp.Llama(path, vocab_only=True, verbose=False)

    def encode(*texts: Array) -> list[Array]:
        return [np.array(model.tokenize(text.tobytes(), special=True), np.int64) for text in texts]

    return encode
