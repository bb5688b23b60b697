"""Ranks sentences by their likeness to a query, with all-MiniLM-L6-v2 on any place.

    python examples/minilm.py --place npu "a query" "one sentence" "another"

It needs onnx, huggingface_hub and tokenizers. Token ids go to the place, and scores come back.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from placeops import PlaceopsError, capture, load, run_op, to_numpy

MODEL, LONGEST = "Xenova/all-MiniLM-L6-v2", 256
SENTENCES = [
    "How do I keep bread fresh for longer?",
    "The orchestra tuned its instruments before the second half.",
    "Wrap the loaf in a cloth and store it somewhere cool, and it will not go stale so soon.",
    "Our train was held outside the station for twenty minutes.",
    "Sourdough needs flour, water, salt and patience.",
    "Matrix products dominate the running time of a transformer.",
]


def model_file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def likeness(states: Any, mask: Any) -> Any:
    """The cosine between each sentence's sum over its tokens and the first's."""
    sums = (mask[:, None, :] @ states)[:, 0]
    return run_op("cos_sim", sums, sums[:1])


class Encoder:
    def __init__(self, place: str, model: str = MODEL) -> None:
        self.place, self.model = place, load(model_file(model, "onnx/model.onnx"))
        self.likeness = capture(likeness, place=place)
        self.tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json")))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(LONGEST)

    def tokenize(self, sentences: Sequence[str]) -> dict[str, Any]:
        """The model's inputs, each [sentences, longest]."""
        rows = self.tokenizer.encode_batch(list(sentences))
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        return {name: np.array([getattr(row, x) for row in rows]) for name, x in fields.items()}

    def token_states(self, tokens: dict[str, Any]) -> Any:
        return self.model.run(tokens, place=self.place)["last_hidden_state"]

    def scores(self, sentences: Sequence[str]) -> Any:
        tokens = self.tokenize(sentences)
        return self.likeness(self.token_states(tokens), tokens["attention_mask"].astype(np.float32))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help="the first is the query")
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    options = parser.parse_args(argv)
    if len(options.sentences) < 2:
        parser.error("give a query and at least one sentence")
    try:
        scores = to_numpy(Encoder(options.place, options.model).scores(options.sentences))[1:, 0]
    except (OSError, ValueError, PlaceopsError) as error:
        parser.exit(2, f"Cannot run {options.model} on {options.place}: {error}\n")
    print(options.sentences[0])
    for k in np.argsort(-scores):
        print(f"{scores[k]:7.3f}  {options.sentences[k + 1]}")


if __name__ == "__main__":
    main()
