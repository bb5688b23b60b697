"""The reader of Paddle 2's format, on programs that are encoded here, with no Paddle."""

# ruff: noqa: E501 - a case to a line
import copy
import pickle
import random
import struct
import time
import tracemalloc

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, PlaceopsError
from placeops.models.paddle import encoding, legacy, saved, wire
from tests.models.test_paddle_files import HOSTILE, WEIGHTS, X, Y, assert_readable, mutated_bytes
from tests.support import run_python

INT64, FLOAT32, UINT32 = 3, 5, 37


def varint(number):
    number %= 2**64
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(each | 0x80 for each in groups[:-1]), groups[-1]])


def encode(message):
    """A message is a list of [number, value], where a value may be a message."""
    parts = []
    for number, value in message:
        if isinstance(value, int):
            parts += varint(number * 8), varint(value)
        elif isinstance(value, float):
            parts += varint(number * 8 + 5), struct.pack("<f", value)
        else:
            value = value.encode(errors="replace") if isinstance(value, str) else value
            value = encode(value) if isinstance(value, list) else value
            parts += varint(number * 8 + 2), varint(len(value)), value
    return b"".join(parts)


def var(name, shape, dtype=FLOAT32, persistable=False):
    tensor = [[1, dtype], *([2, size] for size in shape)]
    return [3, [[1, name], [2, [[1, 7], [3, [[1, tensor]]]]], [3, persistable]]]


def attr(name, value):
    """A set of one name stands for an attribute that is given as that variable."""
    values = list(value) if isinstance(value, list | set) else [value]
    if isinstance(value, list):
        kind, number = (4, 7) if float in map(type, value) else (3, 6)
    else:
        kinds = {int: (0, 3), float: (1, 4), str: (2, 5), bool: (6, 10), set: (13, 17)}
        kind, number = kinds[type(value)]
    return [[1, name], [2, kind], *([number, x] for x in values)]


def op(kind, inputs, outputs="Out=y", **attrs):
    """Slots are spelled X=a,b Y=c."""
    slots = [
        [number, [[1, slot], *([2, name] for name in names.split(","))]]
        for number, words in ((1, inputs), (2, outputs))
        for slot, names in (word.split("=") for word in words.split())
    ]
    return [4, [[3, kind], *slots, *([4, attr(*pair)] for pair in attrs.items())]]


def program(*fields, inputs=("x",), outputs=("y",), version=2004002):
    feeds = [op("feed", "X=feed", f"Out={x}", col=k) for k, x in enumerate(inputs)][::-1]
    fetches = [op("fetch", f"X={y}", "Out=fetch", col=k) for k, y in enumerate(outputs)]
    return [[1, [[1, 0], [2, -1], *feeds, *fields, *fetches]], [4, [[1, version]]]]


def convnet(*more):
    """convnet.json, as Paddle 1 would save it. It writes y over and over."""
    norm = {"Scale": "w_0", "Bias": "b_0", "Mean": "w_1", "Variance": "w_2"}
    shapes = {f"batch_norm2d_0.{name}": [4] for name in norm.values()}
    shapes |= {"conv2d_0.w_0": [4, 3, 3, 3], "conv2d_0.b_0": [4]}
    shapes |= {"linear_0.w_0": [64, 5], "linear_0.b_0": [5]}
    statistics = " ".join(f"{slot}=batch_norm2d_0.{name}" for slot, name in norm.items())
    return program(
        *(var(name, shape, persistable=True) for name, shape in shapes.items()),
        *(var("x", [-1, 3, 8, 8]), var("c", [-1, 4, 8, 8]), var("y", [-1, 5])),
        op("conv2d", "Input=x Filter=conv2d_0.w_0", "Output=c", paddings=[1, 1], use_cudnn=True),
        op("elementwise_add", "X=c Y=conv2d_0.b_0", "Out=c", axis=1),
        op("batch_norm", f"X=c {statistics}", "Y=y MeanOut=batch_norm2d_0.w_1", is_test=True),
        op("relu", "X=y"),
        op("pool2d", "X=y", ksize=[2, 2], strides=[2, 2], pooling_type="max"),
        op("mul", "X=y Y=linear_0.w_0"),
        op("elementwise_add", "X=y Y=linear_0.b_0"),
        *more,
    )


@pytest.fixture
def load(tmp_path):
    def load(message, weights=None):
        path = tmp_path / "inference.pdmodel"
        path.write_bytes(message if isinstance(message, bytes) else encode(message))
        if weights:
            path.with_suffix(".pdiparams").write_bytes(weights)
        return placeops.load(path)

    return load


@pytest.mark.places("cpu", "npu")
def test_it_gives_paddles_output_at_any_batch_after_pickling(load, place):
    model = pickle.loads(pickle.dumps(load(convnet(), WEIGHTS)))
    assert model.inputs == {"x": placeops.TensorMeta((-1, 3, 8, 8), "float32")}
    for rows in ([0, 1], [1], []):
        y = model.run({"x": X[rows]}, place=place)["y"]
        np.testing.assert_allclose(placeops.to_numpy(y), Y[rows], 1e-5, 1e-5)


def test_it_needs_neither_paddle_nor_protobuf(load, tmp_path):
    load(convnet(), WEIGHTS)
    script = "import sys; sys.modules.update(paddle=None, google=None); import placeops"
    script += f"; print(placeops.load({str(tmp_path / 'inference.pdmodel')!r}))"
    assert run_python(script) == "<Model ('x': float32[-1, 3, 8, 8]) -> 'y'>"


A = np.random.default_rng(0).standard_normal((3, 1, 4)).astype("float32")
ROWS = A[:, 0]
BACKWARD = {"axes": [2], "starts": [2**31 - 1], "ends": [-1], "strides": [-1]}


def number(name, value):
    return op("fill_constant", "", f"Out={name}", shape=[1], dtype=INT64, str_value=str(value))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([op("squeeze", "X=x", axes=[1])], ROWS),
        ([op("unsqueeze", "X=x", axes=[0])], A[None]),
        ([op("flatten", "X=x", axis=3)], A.reshape(12, 1)),
        ([op("transpose", "X=x", axis=[2, 0, 1])], A.transpose(2, 0, 1)),
        ([op("reshape", "X=x", shape=[0, -1, 2], inplace=True)], A.reshape(3, 2, 2)),
        ([op("fill_zeros_like", "X=x")], 0 * A),
        (
            [op("arg_max", "X=x", axis=-1), op("one_hot", "X=y", depth=4)],
            np.eye(4, dtype="float32")[ROWS.argmax(1)],
        ),
        (
            [op("squeeze", "X=x"), op("abs", "X=y", "Out=z"), op("cos_sim", "X=y Y=z", "Out=y XNorm=n")],
            ((ROWS * abs(ROWS)).sum(1) / (ROWS * ROWS).sum(1))[:, None],
        ),
        ([op("assign_value", "", shape=[2], dtype=FLOAT32, fp32_values=[0.5, 2.0])], np.float32([0.5, 2])),
        ([number("y", 2**60 + 1)], np.array([2**60 + 1])),
        ([number("k", 2), op("reduce_sum", "X=x", dim={"k"})], A.sum(2)),
        ([var("y", [1]), op("reduce_max", "X=x", reduce_all=True)], A.max()[None]),
        ([var("y", []), op("reduce_max", "X=x", reduce_all=True)], A.max()),
        ([op("strided_slice", "Input=x", **BACKWARD)], A[..., ::-1]),
        ([number("k", -1), op("strided_slice", "Input=x EndsTensorList=k", **BACKWARD)], A[..., ::-1]),
        ([op("strided_slice", "Input=x", axes=[2], starts=[0], ends=[-1], strides=[2])], A[..., :-1:2]),
        (
            [op("abs", "X=x", "Out=z"), op("share_data", "X=z"), op("scale", "X=z", "Out=z", scale=2.0)],
            2 * abs(A),
        ),
    ],
)  # fmt: skip
def test_what_only_older_paddles_write(load, fields, expected):
    y = load(program(var("x", [-1, 1, 4]), *fields)).run([A], place="npu")["y"]
    np.testing.assert_allclose(placeops.to_numpy(y), expected, 1e-6, 1e-6, strict=True)


def test_rnn_takes_its_state_and_weights_as_lists(load):
    h, (u, v) = A[:1], np.random.default_rng(1).standard_normal((2, 4, 4), "float32")
    inputs, outputs = (
        "Input=x PreState=h WeightList=u,v",
        "Out=y State=last DropoutState=d Reserve=r",
    )
    given = {"x": A, "h": h, "u": u, "v": v}
    fields = *(var(k, x.shape) for k, x in given.items()), op("rnn", inputs, outputs, hidden_size=4)
    found = load(program(*fields, inputs=given, outputs=["y", "last"])).run(given, place="npu")
    states = np.concatenate([h := np.tanh(x @ u.T + h @ v.T) for x in A.astype(float)])
    np.testing.assert_allclose(placeops.to_numpy(found["y"]), states, 0, 1e-5)
    np.testing.assert_allclose(placeops.to_numpy(found["last"]), h, 0, 1e-5)


def test_for_paddle_3_an_end_of_minus_1_is_the_last_element(load):
    fields = var("x", A.shape), op("strided_slice", "Input=x", **BACKWARD)
    assert load(program(*fields, version=3003001)).run([A])["y"].shape == (3, 1, 0)


def test_inputs_and_outputs_are_in_the_order_of_their_columns(load):
    fields = var("b", [1]), var("a", [1]), op("elementwise_sub", "X=b Y=a")
    model = load(program(*fields, inputs="ba", outputs="ya"))
    outputs = model.run([np.float32([5]), np.float32([1])])
    assert [(name, x.item()) for name, x in outputs.items()] == [("y", 4), ("a", 1)]


def test_a_rank_that_decides_a_broadcast_is_checked(load):
    fields = var("x", [4]), var("z", [4, 4]), op("relu", "X=x", "Out=z")
    model = load(program(*fields, op("elementwise_add", "X=z Y=x", axis=0)))
    with pytest.raises(InvalidArgumentError, match="gives 1 axes, but the file says 2"):
        model.run([ROWS[0]])


def test_lists_may_be_packed_and_unknown_fields_are_skipped(load):
    perm = [[1, "axis"], [2, 3], [6, b"".join(map(varint, [-1, 0, 1]))], [99, "new"]]
    transpose = op("transpose2", "X=x")
    transpose[1].append([4, perm])
    y = load(program(var("x", A.shape), transpose)).run([A])["y"]
    np.testing.assert_array_equal(y, A.transpose(2, 0, 1))


def test_every_cause_is_listed_before_the_weights_are_read(load):
    causes = {
        "'zeta'": op("zeta", "X=y"),
        "'relu' with the attribute 'slope'": op("relu", "X=y", slope=0.5),
        "'relu' with the input 'Bias'": op("relu", "X=y Bias=y"),
        "'relu' with fuse_activation='gelu'": op("relu", "X=y", fuse_activation="gelu"),
        "'relu6' with threshold=4.0": op("relu6", "X=y", threshold=4.0),
        "'softmax' with a tensor for 'axis'": op("softmax", "X=y", axis={"y"}),
        "'softmax' with axis='last'": op("softmax", "X=y", axis="last"),
        "'dropout' with is_test=False": op("dropout", "X=y"),
        "'elementwise_add' with axis=3": op("elementwise_add", "X=c Y=y", axis=3),
        "'fill_constant' with str_value='x'": number("k", "x"),
        "'layer_norm' with the output 'Mean'": op("layer_norm", "X=y", "Y=z Mean=y"),
        "the dtype 'uint32'": op("cast", "X=y", out_dtype=UINT32),
        "a change to the parameter 'linear_0.b_0'": op("assign", "X=y", "Out=linear_0.b_0"),
    }
    loop = [1, [[1, 1], op("in_a_loop", "X=y"), op("relu", "X=y")]]
    with pytest.raises(NotFoundError) as caught:
        load([*convnet(*causes.values()), loop])
    assert str(caught.value).split("\n")[1] == ", ".join(sorted([*causes, "'in_a_loop'"])) + "."


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (b"", "no block"),
        (b'{"base_code": {}}', "not a Paddle program"),
        (pickle.dumps([1]), "not a Paddle program"),
        (b"\x0a" + varint(2**62), "a field of 4,611,686,018,427,387,904 bytes has 0"),
        (b"\x08" + b"\xff" * 10**6, "has no end"),
        ([[1, 5]], "holds an integer"),
        (program(var("x", [1]), outputs=()), "no outputs"),
        (program(), "'x' is not declared"),
        (program(var("x", [1] * 10)), "10 axes"),
        (program(var("x", [1])), "'y' is read before"),
        (program(var("x", [1]), var("w", [-1], persistable=True)), "unknown size"),
        (program(var("x", [1]), op("relu", "X=x,x")), "2 tensors in place of one"),
        (program(var("x", [1]), op("clip", "X=x")), "has no attribute 'min'"),
        (program(var("x", [1]), op("relu", f"X={HOSTILE[:4]}")), r"\\x1b"),
        (convnet(), "should be in 'inference.pdiparams'"),
    ],
    ids=lambda x: x[:20] if isinstance(x, str) else "",
)
def test_what_is_no_program(load, message, words):
    with pytest.raises(InvalidArgumentError, match=words) as caught:
        load(message)
    assert_readable(caught.value)


@pytest.mark.parametrize(
    ("module", "limit"), [(encoding, "MAX_BYTES"), (wire, "MAX_FIELDS"), (saved, "MAX_OPS")]
)
def test_limits(load, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 8)
    with pytest.raises(InvalidArgumentError, match=r"(limit .*is|over) 8"):
        load(convnet(), WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: b"\x08\x00" * 2**24,
        lambda: b"\x0a\x00" * 1_900_000,
        lambda: encode([[1, b"\x22\x00" * 2**23]]),
        lambda: encode([[1, b"\x22\x00" * 100_001]]),
        lambda: encode([[1, b"\x1a\x00" * 1_900_000]]),
        lambda: encode([[1, [[4, [[4, [[2, 3], [6, bytes(2**24)]]]]]]]]),
        lambda: encode([[1, [[4, [[4, [[2, 4], [7, bytes(2**24)]]]]]]]]),
    ],
    ids=["fields", "blocks", "empty ops", "ops", "variables", "packed integers", "packed floats"],
)
def test_a_file_of_the_greatest_size_is_refused_in_seconds(load, make):
    data, start = make(), time.process_time()
    with pytest.raises(InvalidArgumentError, match=r"limit is|over 2,000,000"):
        load(data)
    assert time.process_time() - start < 10


def test_every_truncation_is_refused(load):
    message = convnet()
    data = encode(message[:1])  # a program without its version is whole
    for length in range(0, len(data), 7):
        with pytest.raises(InvalidArgumentError, match="cut short"):
            load(data[:length], WEIGHTS)


ODD = [0, -1, 1, 2, 3, 7, 13, 2**31, -(2**63), 0.5, float("nan"), "", "y", HOSTILE, b"\xff", []]


def fields_of(message):
    for k, (_, value) in enumerate(message):
        yield message, k
        if isinstance(value, list):
            yield from fields_of(value)


def mutate_tree(message, rng):
    (parent, k), (other, j) = rng.choices(list(fields_of(message)), k=2)
    (number, value), borrowed = parent[k], copy.deepcopy(other[j])
    changes = [number, rng.choice(ODD)], [number, borrowed[1]], [rng.randrange(22), value]
    parent[k : k + 1] = rng.choice([[], [parent[k], borrowed], *([x] for x in changes)])
    return encode(message)


def mutate_number(message, rng):
    """These get past the reader, to the ops."""
    field = rng.choice([x[k] for x, k in fields_of(message) if type(x[k][1]) is int])
    field[1] = rng.choice([rng.randrange(-2, 27), 2 ** rng.randrange(20, 64)])
    return encode(message)


def mutate_kind(message, rng):
    """An op of any kind, with some of the slots and attributes that the rules read."""
    slots = rng.sample(["Input", "Y", "Index", "Ids", "W", "Scale", "ShapeTensor", "Start"], 2)
    inputs = " ".join(f"{slot}={rng.choice('xyc')}" for slot in ["X", *slots[: rng.randrange(2)]])
    names = ["axis", "axes", "shape", "dim", "scale", "dtype", "num", "str_value", "alpha", "ksize"]
    values = [*ODD[:-2], [0], [-1, 2**40], [0.5], {"y"}, True]
    attrs = {name: rng.choice(values) for name in rng.sample(names, rng.randrange(2))}
    return encode(convnet(op(rng.choice(sorted(legacy.RULES)), inputs, **attrs)))


def mutate_bytes(message, rng):
    return mutated_bytes(encode(message), rng)


def mutate_a_byte(message, rng):
    """It keeps the lengths, so it reaches the inner messages."""
    data = bytearray(encode(message))
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


@pytest.mark.thorough
@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "mutate", [mutate_tree, mutate_number, mutate_kind, mutate_bytes, mutate_a_byte]
)
def test_a_mutation_gives_a_result_or_our_error(load, mutate, count):
    errors = []
    for seed in range(count):
        data = mutate(convnet(), random.Random(seed))
        try:
            tracemalloc.start()
            try:
                model = load(data, WEIGHTS)
            finally:
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                assert peak < 2**25
            model.run([X], place="npu")
        except PlaceopsError as error:
            errors.append(error)
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert count / 10 < len(errors) < count
    for error in errors:
        assert not isinstance(error, MemoryError)
        assert_readable(error)
