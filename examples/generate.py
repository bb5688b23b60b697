"""Answers with SmolLM2-135M-Instruct on any place, taking the likeliest token each time.

    python examples/exports.py smollm2 smollm2.onnx
    python examples/generate.py smollm2.onnx "Why is the sky blue?" --place npu

It needs onnx, huggingface_hub and tokenizers. The cache of keys and values stays on the place.
"""

import argparse
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from placeops import Model, PlaceopsError, load, run_op, to_numpy

MODEL, END_OF_TURN, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 8192
CHAT = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n"
)
"""The model's chat template, for one question."""


def generate(model: Model, ids: Sequence[int], count: int, place: str) -> Iterator[int]:
    """At most `count` tokens after the prompt's, up to the end of the turn or of the context."""
    if len(ids) >= CONTEXT:
        raise ValueError(f"The prompt has {len(ids)} tokens, and must have fewer than {CONTEXT}.")
    past = [meta for name, meta in model.inputs.items() if name.startswith("past.")]
    if not past:
        raise ValueError("This model takes no cache. Make one that does with `exports.py smollm2`.")
    cache = [np.zeros((1, x.shape[1], 0, x.shape[3]), x.dtype) for x in past]
    for _ in range(min(count, CONTEXT - len(ids))):
        logits, *cache = model.run([np.array([ids], np.int64), *cache], place=place).values()
        ids = [int(to_numpy(run_op("argmax", logits)))]
        yield ids[0]
        if ids[0] == END_OF_TURN:
            return


def print_as_it_comes(tokenizer: Tokenizer, tokens: Iterable[int]) -> None:
    held = []
    for token in tokens:
        held.append(token)
        # A character's bytes may lie in several tokens.
        if not (text := tokenizer.decode(held)).endswith("\N{REPLACEMENT CHARACTER}"):
            print(text, end="", flush=True)
            held.clear()
    print(tokenizer.decode(held))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="the file from `exports.py smollm2`")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=100, help="the most that the answer may have")
    parser.add_argument("--place", default="cpu")
    options = parser.parse_args(argv)
    if not options.text.strip() or options.tokens < 1:
        parser.error("the text must not be empty, and --tokens must be above 0")
    try:
        options.text.encode()  # the tokenizer's own error for bytes that are not text is obscure
        model = load(options.model)
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        ids = tokenizer.encode(CHAT.format(options.text)).ids
        print_as_it_comes(tokenizer, generate(model, ids, options.tokens, options.place))
    except (OSError, ValueError, PlaceopsError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
