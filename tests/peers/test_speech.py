"""Published speech models, which branch and have sizes that depend on data, against onnxruntime."""

import numpy as np
import pytest

from placeops import load, to_numpy

pytestmark = [pytest.mark.peers, pytest.mark.places("cpu", "npu"), pytest.mark.slow_on("npu-numpy")]

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def both(peer, path, place, atol):
    """Our model, and a function that compares a run with onnxruntime's and returns our results."""
    model, session = load(path), peer("onnxruntime").InferenceSession(path)

    def run(**inputs):
        ours = [to_numpy(x) for x in model.run(inputs, place=place).values()]
        for found, expected in zip(ours, session.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=atol, atol=atol, strict=True)
        return ours

    return model, run


@pytest.fixture
def silero(peer, place):
    peer("onnx")
    from benchmarks.zoo import wheel_file

    return lambda name: both(peer, wheel_file("silero-vad", f"silero_vad{name}.onnx"), place, 1e-4)


def vowel(rate, samples):
    """Silence, and then a buzz of falling pitch with two formants."""
    time = np.arange(samples) / rate
    phase, harmonics = 2 * np.pi * (140 * time - 30 * time**2), np.arange(1, 25)[:, None]
    gains = sum(np.exp(-(((harmonics * 130 - formant) / 150) ** 2)) for formant in (700, 1200))
    sound = 0.1 * ((gains + 0.3 / harmonics) * np.sin(harmonics * phase)).sum(0)
    return (sound * (time > time[-1] / 3)).astype(np.float32)


@pytest.mark.parametrize(("name", "rates"), [("", [16000, 8000]), ("_16k_op15", [16000])])
def test_silero_follows_a_stream(silero, name, rates):
    model, run = silero(name)
    for rate in rates:
        state, chances = np.zeros((2, 1, 128), np.float32), []
        for chunk in vowel(rate, 12 * 576 * rate // 16000).reshape(12, 1, -1):
            chance, state = run(input=chunk, state=state, sr=np.array(rate))
            chances.append(chance.item())
        assert chances[0] < 0.5 < max(chances)  # so the comparison met both answers
    assert len(model.why_traced()) == len(rates)


def test_silero_takes_a_sequence_of_any_length(silero):
    (model, run), state = silero("_16k_sequence"), np.zeros((1, 1, 128), np.float32)
    for length in (12, 31):
        run(input=vowel(16000, length * 576).reshape(length, 576), h=state, c=state)
    assert model.why_traced() == ["the first call"]


@pytest.mark.slow_on("npu-opencl", "npu-numpy")
def test_a_piper_voice_says_sentences_of_any_length(peer, place):
    model, run = both(peer, peer("huggingface_hub").hf_hub_download(*VOICE), place, 2e-4)

    def inputs(count, noise):
        ids = np.random.default_rng(count).integers(14, 60, (1, count))
        return {
            "input": ids,
            "input_lengths": np.array([count]),
            "scales": np.float32([noise, 1, noise]),
        }

    sounds = [run(**inputs(count, 0))[0] for count in (21, 13, 34)]
    assert len({each.size for each in sounds}) == 3
    assert min(each.std() for each in sounds) > 0.01
    assert model.why_traced() == ["the first call"]
    takes = [to_numpy(model.run(inputs(21, 0.7), place=place, seed=x)["output"]) for x in (1, 2, 1)]
    assert takes[0].tobytes() == takes[2].tobytes() != takes[1].tobytes()
