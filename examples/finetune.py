"""Fine-tunes MiniLM to tell praise from blame, on any place, and prints eager torch's loss beside.

    python examples/finetune.py --place npu

It needs torch and transformers. The forward and backward passes run on the place. The parameters
stay torch's, so any optimizer works.
"""

import argparse
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from placeops import PlaceopsError

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
REVIEWS = {
    "The kettle boils in a minute and pours without a drip.": 1,
    "These boots kept my feet dry all winter.": 1,
    "A clear manual, and every screw was in the box.": 1,
    "The battery lasts for days.": 1,
    "The lid cracked in the first week.": 0,
    "It is loud, slow and hard to clean.": 0,
    "Two of the four legs were missing.": 0,
    "The zip broke before I had left the house.": 0,
}


def losses(model: Any, batch: Mapping[str, Any], steps: int, **options: Any) -> Iterator[float]:
    """The loss before each step, on a copy of the model. With no options, torch runs it."""
    model = copy.deepcopy(model).eval()  # with dropout, no two runs would agree
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    forward = torch.compile(model, backend="placeops", options=options) if options else model
    for _ in range(steps):
        loss = forward(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--place", default="cpu")
    parser.add_argument("--precision", choices=["float16", "bfloat16"], help="of the products")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    given = parser.parse_args()
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(given.model, num_labels=2)
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    batch = {**tokenizer(list(REVIEWS), padding=True, return_tensors="pt")}
    batch["labels"] = torch.tensor(list(REVIEWS.values()))
    ours = losses(model, batch, given.steps, place=given.place, precision=given.precision)
    try:
        for step, pair in enumerate(zip(ours, losses(model, batch, given.steps), strict=True)):
            print(f"step {step:3}  {given.place} {pair[0]:.5f}  torch {pair[1]:.5f}")
    except PlaceopsError as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    main()
