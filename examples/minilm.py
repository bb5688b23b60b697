"""Ranks sentences by their likeness to a query, with all-MiniLM-L6-v2 on any place.

    python examples/minilm.py --place npu "a query" "one sentence" "another"

It needs huggingface_hub, safetensors and tokenizers 1.0 or newer. Token ids go to the place and
scores come back; all in between is `run_op` on that place.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Padding, Tokenizer, Truncation

from placeops import PlaceopsError, run_op, to_numpy, to_place

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I keep bread fresh for longer?",
    "The orchestra tuned its instruments before the second half.",
    "Wrap the loaf in a cloth and store it somewhere cool, and it will not go stale so soon.",
    "Our train was held outside the station for twenty minutes.",
    "Sourdough needs flour, water, salt and patience.",
    "Matrix products dominate the running time of a transformer.",
]


class Tokens(NamedTuple):
    """Each is [sentences, longest], in int64."""

    input_ids: Any
    token_type_ids: Any
    attention_mask: Any


def model_file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


class Encoder:
    """A BERT encoder with mean pooling. Its weights are copied to the place once."""

    def __init__(self, place: str, model: str = MODEL) -> None:
        def settings(name: str) -> Any:
            return json.loads(model_file(model, name).read_bytes())

        self.place, self.config = place, settings("config.json")
        self.masked_out = to_place(np.array(-np.inf, np.float32), place)
        self.tokenizer = Tokenizer.from_file(str(model_file(model, "tokenizer.json"))).compile()
        self.truncation = Truncation(settings("sentence_bert_config.json")["max_seq_length"])
        self.weights = {
            name: to_place(array, place)
            for name, array in load_file(model_file(model, "model.safetensors")).items()
            if name.startswith(("embeddings.", "encoder.")) and array.dtype.kind == "f"
        }

    def tokenize(self, sentences: Sequence[str]) -> Tokens:
        padding = Padding(pad_id=self.config["pad_token_id"])
        rows = self.tokenizer.encode_batch(
            list(sentences), padding=padding, truncation=self.truncation
        )
        columns = ("ids", "type_ids", "attention_mask")
        return Tokens(*(np.array([getattr(row, c) for row in rows], np.int64) for c in columns))

    def token_states(self, tokens: Tokens) -> Any:
        """The last layer's output, [sentences, longest, width]."""
        count, longest = tokens.input_ids.shape
        visible = to_place(tokens.attention_mask.reshape(count, 1, 1, longest) != 0, self.place)
        x = self._look_up("word", tokens.input_ids)
        x = run_op("add", x, self._look_up("token_type", tokens.token_type_ids))
        x = self._add_and_norm("embeddings", x, self._look_up("position", np.arange(longest)))
        for number in range(self.config["num_hidden_layers"]):
            layer = f"encoder.layer.{number}"
            heard = self._attend(f"{layer}.attention.self", x, visible)
            heard = self._linear(f"{layer}.attention.output.dense", heard)
            x = self._add_and_norm(f"{layer}.attention.output", x, heard)
            wide = run_op("gelu", self._linear(f"{layer}.intermediate.dense", x))
            x = self._add_and_norm(
                f"{layer}.output", x, self._linear(f"{layer}.output.dense", wide)
            )
        return x

    def embed(self, tokens: Tokens) -> Any:
        """One unit vector per sentence: the direction of the mean over its tokens."""
        mask = to_place(tokens.attention_mask[:, None, :].astype(np.float32), self.place)
        total = run_op("matmul", mask, self.token_states(tokens))
        total = run_op("reshape", total, shape=(len(tokens.input_ids), -1))
        square = run_op("reduce_sum", run_op("multiply", total, total), axes=(1,), keep_dims=True)
        return run_op("divide", total, run_op("sqrt", square))

    def scores(self, sentences: Sequence[str]) -> Any:
        """The cosine between each sentence and the first, [sentences, 1]."""
        embeddings = self.embed(self.tokenize(sentences))
        return run_op("cos_sim", embeddings, run_op("gather", embeddings, [0]))

    def _look_up(self, table: str, ids: Any) -> Any:
        weight = self.weights[f"embeddings.{table}_embeddings.weight"]
        return run_op("embedding", to_place(ids, self.place), weight)

    def _linear(self, name: str, x: Any) -> Any:
        rows = run_op("reshape", x, shape=(-1, x.shape[-1]))
        product = run_op("matmul", rows, self.weights[f"{name}.weight"], transpose_y=True)
        out = run_op("add", product, self.weights[f"{name}.bias"])
        return run_op("reshape", out, shape=(*x.shape[:-1], -1))

    def _add_and_norm(self, name: str, x: Any, update: Any) -> Any:
        affine = (self.weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        attrs = {"epsilon": self.config["layer_norm_eps"], "begin_norm_axis": -1}
        return run_op("layer_norm", run_op("add", x, update), *affine, **attrs).y

    def _attend(self, name: str, x: Any, visible: Any) -> Any:
        by_head = (*x.shape[:2], self.config["num_attention_heads"], -1)

        def heads(part: str) -> Any:
            split = run_op("reshape", self._linear(f"{name}.{part}", x), shape=by_head)
            return run_op("transpose", split, perm=(0, 2, 1, 3))

        query, key, value = map(heads, ("query", "key", "value"))
        temperature = run_op("full_like", query, value=math.sqrt(query.shape[-1]), shape=())
        logits = run_op("matmul", run_op("divide", query, temperature), key, transpose_y=True)
        shares = run_op("softmax", run_op("where", visible, logits, self.masked_out))
        mixed = run_op("transpose", run_op("matmul", shares, value), perm=(0, 2, 1, 3))
        return run_op("reshape", mixed, shape=x.shape)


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
