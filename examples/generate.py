"""Continues a text with distilgpt2 on any place, taking the likeliest token each time.

    python examples/exports.py distilgpt2 distilgpt2.onnx
    python examples/generate.py distilgpt2.onnx "The best way to learn is" --place npu

It needs onnx, huggingface_hub and tokenizers.
"""

import argparse
from collections.abc import Sequence

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from placeops import Model, PlaceopsError, load, run_op, to_numpy

END_OF_TEXT, CONTEXT = 50256, 1024


def continued(model: Model, ids: Sequence[int], count: int, place: str) -> list[int]:
    ids = list(ids) or [END_OF_TEXT]
    for _ in range(count):
        logits = model.run([[ids[-CONTEXT:]]], place=place)["logits"]
        ids.append(int(to_numpy(run_op("argmax", logits))))
        if ids[-1] == END_OF_TEXT:
            break
    return ids


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="the file from exports.py")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=20)
    parser.add_argument("--place", default="cpu")
    options = parser.parse_args(argv)
    try:
        tokenizer = Tokenizer.from_file(hf_hub_download("distilbert/distilgpt2", "tokenizer.json"))
        ids = tokenizer.encode(options.text).ids
        print(tokenizer.decode(continued(load(options.model), ids, options.tokens, options.place)))
    except (OSError, PlaceopsError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
