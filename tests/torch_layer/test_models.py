"""transformers' models by our back end, against eager torch."""

import copy
import sys
import warnings
from pathlib import Path

import pytest

import placeops
from examples.c_device.c_device import CBackend
from examples.opencl_device.opencl_device import OpenClBackend
from examples.toy_device.toy_device import ToyBackend
from tests.support import ROOT

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("numpy_engine")]
slow = pytest.mark.slow
TOKENS = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = TOKENS | {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
DECODER = SMALL | {"num_key_value_heads": 2}
PAIR = TOKENS | {"d_model": 32, "decoder_start_token_id": 1}
HALVES = {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
FAMILIES = {
    "bert": ("MaskedLM", SMALL),
    "vit": ("ImageClassification", SMALL | {"image_size": 32, "patch_size": 8}),
    "t5": ("Seq2SeqLM", PAIR | {"d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}),
    "whisper": ("SpeechSeq2Seq", PAIR | HALVES | {"num_mel_bins": 8, "max_source_positions": 10}),
    "resnet": ("ImageClassification", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}),
    "mixtral": ("CausalLM", DECODER | {"num_local_experts": 4}),
    **dict.fromkeys(["llama", "gpt2", "bloom", "falcon", "mamba", "phi3"], ("CausalLM", DECODER)),
    **dict.fromkeys(["gemma2", "qwen3"], ("CausalLM", DECODER | {"head_dim": 8})),
    "deberta-v2": (
        "MaskedLM",
        SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    ),
    "longformer": ("MaskedLM", SMALL | {"attention_window": 4}),
    "bart": ("Seq2SeqLM", PAIR | HALVES),
    "dinov2": ("ImageClassification", SMALL | {"image_size": 64, "patch_size": 8}),
    "convnext": ("ImageClassification", {"hidden_sizes": [8], "depths": [1], "num_stages": 1}),
    "mobilenet_v2": ("ImageClassification", {"depth_multiplier": 0.25}),
    "swin": (
        "ImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "wav2vec2": (
        "AudioClassification",
        SMALL | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]},
    ),
}
PUBLISHED = {
    "google/vit-base-patch16-224": "ImageClassification",
    "microsoft/resnet-50": "ImageClassification",
    "google-bert/bert-base-uncased": "MaskedLM",
    "google-t5/t5-small": "Seq2SeqLM",
    "openai/whisper-tiny": "SpeechSeq2Seq",
}


@pytest.fixture
def transformers(peer, monkeypatch):
    # It would take our folder kernels/ for a package of that name.
    monkeypatch.setattr(sys, "path", [x for x in sys.path if Path(x).resolve() != ROOT])
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    with warnings.catch_warnings():  # its own, and dynamo's about its code
        warnings.simplefilter("ignore")
        yield peer("transformers")


def tiny(transformers, family, kind=None):
    usual, sizes = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **sizes)
    return getattr(transformers, f"AutoModelFor{kind or usual}").from_config(config).eval()


def batch_for(torch, model, kind, side=32):
    ids, classes = torch.randint(3, 99, (2, 7)), torch.tensor([0, 1])
    if kind == "ImageClassification":
        return {"pixel_values": torch.randn(2, 3, side, side), "labels": classes}
    if kind == "AudioClassification":
        return {"input_values": torch.randn(2, 400), "labels": classes}
    if kind == "SpeechSeq2Seq":
        shape = 2, model.config.num_mel_bins, 2 * model.config.max_source_positions
        return {"input_features": torch.randn(shape), "labels": ids}
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    labels = classes if kind == "SequenceClassification" else ids
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize(
    ("family", "where"),
    [
        pytest.param(
            x, where, marks=() if (x, where) in {("t5", "npu"), ("mixtral", "npu")} else slow
        )
        for x in FAMILIES
        for where in ("cpu", "npu")
    ],
)
def test_a_family_s_loss_and_gradients(torch, transformers, compiled, family, where):
    model = tiny(transformers, family)
    twin, batch = copy.deepcopy(model), batch_for(torch, model, FAMILIES[family][0])
    wanted, found = model(**batch), compiled(twin, fullgraph=False, place=where)(**batch)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-4, atol=1e-5)
    wanted.loss.backward()
    with placeops.trace() as trace:
        found.loss.backward()
    assert where in {each.place for each in trace.events}
    for a, b in zip(model.parameters(), twin.parameters(), strict=True):
        limit = 1e-6 if a.grad is None else 1e-6 + 1e-4 * a.grad.abs().max().item()
        torch.testing.assert_close(b.grad, a.grad, rtol=0, atol=limit)


@slow
@pytest.mark.parametrize("where", ["cpu", "npu"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model(torch, transformers, compiled, name, where):
    model = getattr(transformers, f"AutoModelFor{PUBLISHED[name]}").from_pretrained(name)
    batch = batch_for(torch, model, PUBLISHED[name], side=224)
    with torch.no_grad():
        wanted, found = model(**batch).logits, compiled(model, place=where)(**batch).logits
    torch.testing.assert_close(found, wanted, rtol=0, atol=5e-5 * wanted.abs().max().item())


def generates_alike(torch, compiled, model, ids, where, **options):
    options |= {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    wanted = model.generate(ids, **options)
    model.forward = compiled(model.forward, place=where)
    found = model.generate(ids, **options)
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(found.logits, wanted.logits, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("cache", [None, pytest.param("static", marks=slow)])
def test_generate(torch, transformers, compiled, cache):
    model, ids = tiny(transformers, "llama"), torch.tensor([[5, 9, 40, 7]])
    generates_alike(torch, compiled, model, ids, "npu", cache_implementation=cache)


@slow
@pytest.mark.parametrize("where", ["cpu", "npu"])
def test_smollm2_generates_torch_s_tokens(torch, transformers, compiled, where):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)("The sky is blue because").input_ids
    generates_alike(torch, compiled, model, torch.tensor([ids]), where)


@pytest.mark.parametrize(
    "where", ["toy", *(pytest.param(x, marks=slow) for x in ("cpu", "npu", "c", "cl"))]
)
def test_the_example_follows_torch_s_loss(torch, transformers, compiled, scratch_registry, where):
    from examples.finetune import losses

    if backend := {"toy": ToyBackend, "c": CBackend, "cl": OpenClBackend}.get(where):
        placeops.register_backend(backend())
    model = tiny(transformers, "bert", "SequenceClassification")
    model.classifier.weight.data *= 50  # so that a few small steps move the loss
    batch = batch_for(torch, model, "SequenceClassification")
    wanted = list(losses(model, batch, 12))
    assert wanted[-1] < 0.9 * wanted[0]
    assert list(losses(model, batch, 12, place=where)) == pytest.approx(wanted, rel=1e-4)
