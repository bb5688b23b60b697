"""Published torch models, exported with torch.onnx, against torch. They come from Hugging Face."""

import importlib

import numpy as np
import pytest

from placeops import load, to_numpy
from tests.support import ROOT, run_python

pytestmark = [pytest.mark.peers, pytest.mark.slow, pytest.mark.places("cpu", "npu", "gpu")]

GPT2 = """
module = exports.NextToken()
ids = torch.randint(50257, (3, 11))
results = dict(ids=ids, logits=module(ids))
"""
QUESTION = "What is the capital of France?"
SMOLLM2 = f"""
from transformers import AutoTokenizer
module, tokenizer = exports.CachedDecoder(), AutoTokenizer.from_pretrained(exports.SMOLLM2)
chat = [dict(role="user", content={QUESTION!r})]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
ids = prompt["input_ids"][0]
answer = module.model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, len(ids):]
text, batch = tokenizer.decode(answer, skip_special_tokens=True), torch.randint(49152, (2, 9))
logits = module.model(batch).logits[:, -1]
results = dict(prompt=ids, answer=answer, text=text, batch=batch, logits=logits)
"""
UNET = """
from diffusers import DDIMScheduler
module, scheduler = exports.Denoiser(), DDIMScheduler()
scheduler.set_timesteps(3)
x = noise = torch.randn(1, 3, 32, 32)
for time in scheduler.timesteps:
    x = scheduler.step(module(x, time), time, x, use_clipped_model_output=True).prev_sample
results = dict(noise=noise, first=module(noise, torch.tensor([666.0])), picture=x)
"""


def exported(script, folder):
    """In a process of its own: transformers imports a package that our kernels/ would hide."""
    start = "import exports, numpy, torch\ntorch.manual_seed(0)\ntorch.set_grad_enabled(False)"
    end = "module.export('model.onnx')\nnumpy.savez('torch.npz', **results)"
    run_python(start + script + end, cwd=folder, timeout=1200, PYTHONPATH=ROOT / "examples")
    with np.load(folder / "torch.npz") as stored:
        return folder / "model.onnx", dict(stored)


@pytest.fixture(scope="module")
def gpt2(torch, tmp_path_factory):
    return exported(GPT2, tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="module")
def smollm2(torch, tmp_path_factory):
    return exported(SMOLLM2, tmp_path_factory.mktemp("smollm2"))


@pytest.fixture
def example(peer):
    peer("tokenizers")
    return importlib.import_module("examples.generate")


@pytest.fixture(scope="module")
def unet(torch, tmp_path_factory):
    return exported(UNET, tmp_path_factory.mktemp("unet"))


def test_distilgpt2_gives_torch_s_logits(place, gpt2):
    model, theirs = load(gpt2[0]), gpt2[1]
    logits = to_numpy(model.run([theirs["ids"]], place=place)["logits"])
    np.testing.assert_allclose(logits, theirs["logits"], rtol=1e-5)


def test_smollm2_generates_torch_s_tokens(place, smollm2, example):
    model, theirs = load(smollm2[0]), smollm2[1]
    tokens = list(example.generate(model, theirs["prompt"].tolist(), 40, place))
    assert tokens == theirs["answer"].tolist()
    assert tokens[-1] == example.END_OF_TURN


def test_smollm2_takes_several_tokens_of_a_batch_after_a_cache(place, smollm2):
    model, theirs = load(smollm2[0]), smollm2[1]
    cache = [np.zeros((2, 3, 0, 64), np.float32)] * 60
    for ids in np.split(theirs["batch"], [5], axis=1):
        logits, *cache = model.run([ids, *cache], place=place).values()
    np.testing.assert_allclose(to_numpy(logits), theirs["logits"], rtol=0, atol=1e-3)


def test_generate_prints_torch_s_answer_to_the_same_chat(smollm2, example, capsys):
    path, theirs = smollm2
    tokenizer = example.Tokenizer.from_pretrained(example.MODEL)
    assert tokenizer.encode(example.CHAT.format(QUESTION)).ids == theirs["prompt"].tolist()
    example.main([str(path), QUESTION])
    assert capsys.readouterr().out == f"{theirs['text']}\n"


def test_generate_prints_whole_characters(example, capsys):
    tokenizer, text = example.Tokenizer.from_pretrained(example.MODEL), "a 🦜 says 鸚鵡"
    example.print_as_it_comes(tokenizer, tokenizer.encode(text).ids)
    assert capsys.readouterr().out == f"{text}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "must not be empty"),
        (["Hello", "--tokens", "0"], "above 0"),
        (["\udcff"], "can't encode"),
        (["word " * 8192], "fewer than 8192"),
        (["Hello"], "takes no cache"),
    ],
)
def test_generate_refuses(example, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        example.main([str(ROOT / "tests/models/convnet.json"), *arguments])
    assert message in capsys.readouterr().err


def test_the_unet_samples_diffusers_picture(place, unet):
    model, theirs = load(unet[0]), unet[1]
    first = to_numpy(model.run([theirs["noise"], [666]], place=place)["noise"])
    np.testing.assert_allclose(first, theirs["first"], rtol=0, atol=1e-4)
    picture = importlib.import_module("examples.diffusion").sample(model, theirs["noise"], 3, place)
    np.testing.assert_allclose(picture, theirs["picture"], rtol=0, atol=1 / 255)
