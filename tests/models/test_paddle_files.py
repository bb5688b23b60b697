"""The Paddle reader on a saved net and on damaged copies of it, with no Paddle."""

import copy
import json
import os
import pickle
import random
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, PlaceopsError
from placeops.models.paddle import encoding, program, saved

NET = Path(__file__).with_name("convnet.json")
PROGRAM, WEIGHTS = NET.read_bytes(), NET.with_suffix(".pdiparams").read_bytes()
with np.load(NET.with_suffix(".npz")) as archive:
    X, Y = archive["x"], archive["y"]
HOSTILE = "\x1b[2J\n[bold]../%s{0}\u202e\ud800" + "a" * 10_000


class Copy:
    """The net's two files, to be changed and then loaded."""

    def __init__(self, folder):
        self.path, self.weights = folder / "net.json", WEIGHTS
        self.document = json.loads(PROGRAM)
        self.ops = self.document["program"]["regions"][0]["blocks"][0]["ops"]

    def op(self, kind):
        return next(op for op in self.ops if op["#"] == kind)

    def attribute(self, kind, name):
        return next(each["AT"] for each in self.op(kind)["A"] if each["N"] == name)

    def load(self, text=None):
        self.path.write_bytes(json.dumps(self.document).encode() if text is None else text)
        if self.weights is not None:
            self.path.with_suffix(".pdiparams").write_bytes(self.weights)
        return placeops.load(self.path)

    def refused(self, message, text=None, kind=InvalidArgumentError):
        tracemalloc.start()
        try:
            with pytest.raises(kind, match=message) as caught:
                self.load(text).run([X])
            assert tracemalloc.get_traced_memory()[1] < 2**25
        finally:
            tracemalloc.stop()
        assert_readable(caught.value)


def assert_readable(error):
    lines = str(error).split("\n")
    assert len(lines) <= 5
    assert all(line.isprintable() and len(line) < 1000 for line in lines), lines


def record(shape, data=b"", dtype=5):
    described = bytes([8, dtype])
    for size in shape:
        groups = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
        described += bytes([16, *(each | 0x80 for each in groups[:-1]), groups[-1]])
    return struct.pack("<IQII", 0, 0, 0, len(described)) + described + data


@pytest.fixture
def net(tmp_path):
    return Copy(tmp_path)


@pytest.mark.places("cpu", "npu")
def test_it_gives_paddles_output_at_any_batch_after_pickling(place):
    model = pickle.loads(pickle.dumps(placeops.load(NET)))
    assert model.inputs == {"x": placeops.TensorMeta((-1, 3, 8, 8), "float32")}
    for rows in ([0, 1], [1], [1, 0, 0]):
        (y,) = model.run({"x": X[rows]}, place=place).values()
        np.testing.assert_allclose(placeops.to_numpy(y), Y[rows], 1e-5, 1e-5)


def test_sync_batch_norm_which_only_paddles_gpu_build_saves(net):
    net.op("1.batch_norm_")["#"] = "1.sync_batch_norm_"
    np.testing.assert_allclose(*net.load().run([X]).values(), Y, 1e-5, 1e-5)


def test_matmul_with_flatten_which_only_converted_programs_have(net):
    attrs = [{"N": f"{x}_num_col_dims", "AT": {"#": "0.a_i32", "D": 1}} for x in "xy"]
    matmul = net.op("1.matmul")
    matmul |= {"#": "1.matmul_with_flatten", "A": attrs}
    matmul["I"][0] = net.op("1.flatten")["I"][0]
    np.testing.assert_allclose(*net.load().run([X]).values(), Y, 1e-5, 1e-5)


def test_rms_norm_which_only_paddles_gpu_build_saves(net):
    shape = {"N": "normalized_shape", "AT": {"#": "0.a_array", "D": [{"#": "0.a_i64", "D": 5}]}}
    epsilon = {"N": "epsilon", "AT": {"#": "0.a_f64", "D": 0.5}}
    add = net.ops[-2]  # of a bias of zeros
    add |= {"#": "1.rms_norm", "I": [add["I"][0], {"%": 0}], "A": [shape, epsilon]}
    (y,) = net.load().run([X]).values()
    np.testing.assert_allclose(y, Y / np.sqrt((Y * Y).mean(1, keepdims=True) + 0.5), 1e-5, 1e-5)


def test_it_needs_no_paddle():
    script = (
        "import sys; sys.modules['paddle'] = None; import placeops as p; print(p.load(sys.argv[1]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, NET], text=True)
    assert printed == "<Model ('x': float32[-1, 3, 8, 8]) -> 'fetch_name_0'>\n"


@pytest.mark.parametrize("length", [0, 1, 100, len(PROGRAM) - 1])
def test_a_truncated_program(net, length):
    net.refused("cut short", PROGRAM[:length])


@pytest.mark.parametrize("length", [0, 10, 22, 30, 40, len(WEIGHTS) - 1])
def test_truncated_weights(net, length):
    net.weights = WEIGHTS[:length]
    net.refused("cut short|ends before")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (record([5], bytes(20)), r"'batch_norm2d_0.b_0' is float32\[4\] .* but float32\[5\]"),
        (record([4], bytes(32), dtype=6), r"but float64\[4\]"),
        (record([2**40, 2**40]), "but float32.1099511627776"),
        (WEIGHTS + record([1], bytes(4)), "28 bytes after"),
        (struct.pack("<IQII", 0, 0, 0, 2**32 - 1) + WEIGHTS, "no valid record"),
        (struct.pack("<IQII", 0, 2**60, 0, 4) + WEIGHTS[20:], "no valid record"),
        (pickle.dumps({"weight": X}), "no valid record"),
        (None, "should be in 'net.pdiparams'"),
    ],
    ids=["shape", "dtype", "huge", "more", "header", "levels", "pickle", "missing"],
)
def test_other_weights(net, weights, message):
    net.weights = weights
    net.refused(message)


def test_a_pipe_in_place_of_weights_is_not_waited_for(net):
    net.weights = None
    os.mkfifo(net.path.with_suffix(".pdiparams"))
    net.refused("not a file")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([2**28], "needs 1,073,741,824 bytes"),
        ([2**62, 2**62], "cut short"),
        ([0, 2**62, 2**62], "impossible shape"),
    ],
)
def test_sizes_that_both_files_claim(net, shape, message):
    first = next(op for op in net.ops if op["A"][3] == "batch_norm2d_0.b_0")
    first["O"]["TT"]["D"][1] = shape
    net.weights = record(shape) + WEIGHTS[40:]
    net.refused(message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[" * 500_000, "500,000 levels deep"),
        (b'{"a":' * 65 + b"0" + b"}" * 65, "65 levels deep"),
        (b'["]]]\\"]]\\\\",' * 100, "100 levels deep"),
        (b'"' + b'\\"' * 500_000, "not JSON"),
        (b"9" * 100_000, "not JSON"),
        (b"\xff\xfe{}", "not JSON"),
        (pickle.dumps([1]), "not JSON"),
        (b'{"model_type": "bert"}', "not a valid Paddle program"),
        (PROGRAM.replace(b'"pir"', b'"pie"'), "magic"),
    ],
    ids=lambda x: x[:12] if isinstance(x, str) else "",
)
def test_what_is_no_program(net, text, message):
    net.refused(message, text)


@pytest.mark.parametrize(
    ("module", "limit"),
    [(encoding, "MAX_BYTES"), (encoding, "MAX_CONTAINERS"), (saved, "MAX_OPS")],
)
def test_limits(net, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 12)
    net.refused("(limit .*is|over) 12")


def test_a_newer_format(net):
    net.document["base_code"]["version"] = 5
    net.refused("version '5'", kind=NotFoundError)


def test_every_cause_is_listed_before_the_weights_are_read(net):
    body = [{"#": "1.zeta"}, {"#": "1.relu"}, {"#": "2.yield"}]
    net.ops.insert(9, {"#": "1.while", "regions": [{"blocks": [{"ops": body}]}]})
    net.op("1.flatten")["#"], net.weights = "7.custom", None
    net.op("1.relu")["A"].append({"N": "slope", "AT": {"#": "0.a_f32", "D": 0.5}})
    net.op("1.relu")["A"].append({"N": "gain", "AT": {"#": "0.a_c64"}})
    net.attribute("1.pool2d", "pooling_type")["D"] = "median"
    net.ops[0]["O"]["TT"]["D"][0]["#"] = "0.t_ui32"
    norm = net.op("1.batch_norm_")
    net.op("1.relu")["I"][0]["%"] = norm["O"][3]["%"]
    causes = (
        "'7.custom', 'batch_norm_' with more than its first output, "
        "'pool2d' with pooling_type='median'.*, 'relu' with the attribute 'slope', 'while', "
        "'zeta', the attribute 'gain' of the type '0.a_c64', the dtype 'ui32'.$"
    )
    net.refused(causes, kind=NotFoundError)


@pytest.mark.parametrize("name", ["net.json", "net.pdmodel", "net.onnx", "net.pdiparams"])
def test_a_git_lfs_pointer(net, name):
    net.load()
    path = net.path.with_name(name)
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(InvalidArgumentError, match=f"(?s){name}.* is a Git LFS pointer.*lfs pull"):
        placeops.load(net.path if path.suffix == ".pdiparams" else path)


def test_a_branch_that_changes_an_outer_value_in_place(net):
    """The first branch of `if x.max()` clears y, and there is no second one."""
    add, data, zero = net.ops[-2], net.op("1.data"), net.op("1.full_int_array")

    def op(kind, key, inputs, like=add, **attrs):
        attrs = [{"N": name, "AT": {"#": "1.a_intarray", "D": x}} for name, x in attrs.items()]
        results = [like["O"][0] | {"%": key}]
        return {"#": f"1.{kind}", "I": [{"%": x} for x in inputs], "O": results, "A": attrs}

    y, none = add["O"][0]["%"], op("full_int_array", 90, [], zero, value=[])
    none["A"].append(next(x for x in zero["A"] if x["N"] == "dtype"))
    largest = op("amax", 91, [data["O"][0]["%"]], axis=[], keepdim=[])
    largest["A"][1]["AT"] = {"#": "0.a_bool", "D": False}
    attrs = {name: [] for name in ("axes", "decrease_axes", "none_axes", "shape")}
    body = [op("set_value_", 92, [y, 90, 90, 90], values=[0], **attrs), op("relu", 93, [y])]
    branch = {"#": "1.if", "I": [{"%": 91}], "O": [], "regions": [{"blocks": [{"ops": body}]}]}
    net.ops[-1:-1] = none, largest, branch
    model = net.load()
    np.testing.assert_array_equal(*model.run([X]).values(), 0 * Y)
    unchanged = placeops.load(NET).run([0 * X])["fetch_name_0"]
    assert unchanged.any()
    np.testing.assert_allclose(*model.run([0 * X]).values(), unchanged, 1e-5, 1e-5)
    net.ops[-1]["I"] = [{"%": 93}]
    net.refused("'93' is read before")


def test_a_value_that_is_read_too_early_or_made_twice(net):
    net.op("1.relu")["I"][0]["%"] = 25
    net.refused("'25' is read before")
    net.ops.insert(0, net.ops[0])
    net.refused("'1' is made twice")


def test_a_parameter_cannot_be_changed_in_place(net):
    net.op("1.reshape")["#"] = "1.set_value_"
    net.refused("a change to the parameter 'conv2d_0.b_0'", kind=NotFoundError)


def test_a_table_that_is_too_large(net):
    count = copy.deepcopy(net.op("1.full_int_array"))
    count["A"][0]["AT"]["D"], count["O"][0]["%"] = [{"#": "0.a_i64", "D": 10**5}], 99
    eye = net.op("1.reshape")
    eye |= {"#": "1.eye", "I": [{"%": 99}] * 2, "A": net.op("1.data")["A"][2:]}
    net.ops.insert(0, count)
    net.refused("the limit is 16,777,216 elements")


@pytest.mark.parametrize("where", ["op", "attribute", "value", "dtype", "parameter", "layer"])
def test_hostile_names_stay_text(net, where):
    net.attribute("1.conv2d", "groups")["D"] = 7 if where == "layer" else 1
    parent, key = {
        "op": (net.op("1.relu"), "#"),
        "attribute": (net.op("1.conv2d")["A"][0], "N"),
        "value": (net.attribute("1.conv2d", "data_format"), "D"),
        "dtype": (net.ops[0]["O"]["TT"]["D"][0], "#"),
        "parameter": (net.ops[0]["A"], 3),
        "layer": (net.attribute("1.conv2d", "struct_name"), "D"),
    }[where]
    parent[key] = HOSTILE
    net.refused(r"\\x1b", kind=PlaceopsError)


def test_hostile_names_of_inputs_and_outputs_work(net):
    net.attribute("1.data", "name")["D"] = net.attribute("1.fetch", "name")["D"] = HOSTILE
    model = net.load()
    assert repr(model).isprintable()
    np.testing.assert_allclose(model.run({HOSTILE: X})[HOSTILE], Y, 1e-5, 1e-5)


ODD = [
    None,
    True,
    0,
    -1,
    1,
    2,
    3,
    9,
    2**31,
    -(2**63),
    10**30,
    0.5,
    1e308,
    "",
    HOSTILE,
    [],
    {},
    [[]],
]


def slots(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list) and key != "OA":  # which is never read
            yield from slots(child)


def mutate_tree(net, rng):
    places = list(slots(net.document))
    (parent, key), (other, other_key) = rng.choices(places, k=2)
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(rng.choice([rng.choice(ODD), other[other_key]]))


def mutate_number(net, rng):
    """These get past the reader, to the ops."""
    parent, key = rng.choice([(x, k) for x, k in slots(net.ops) if type(x[k]) is int])
    parent[key] = rng.choice([rng.randrange(-2, 27), 2 ** rng.randrange(20, 70)])


def mutate_kind(net, rng):
    op = rng.choice(net.ops[9:-1])
    op["#"], op["A"] = f"1.{rng.choice(sorted(program.ENTRIES))}", rng.choice([[], op["A"]])


def mutated_bytes(data, rng):
    at = rng.randrange(rng.choice([200, len(data)]))
    new = rng.choice(
        [b"", rng.randbytes(1), b"\xff" * 9, b"9999999", data[rng.randrange(at + 1) : at]]
    )
    return data[:at] + new + data[at + rng.choice([0, len(new), 8]) :]


def mutate_text(net, rng):
    return mutated_bytes(PROGRAM, rng)


def mutate_weights(net, rng):
    net.weights = mutated_bytes(WEIGHTS, rng)


@pytest.mark.thorough
@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "mutate", [mutate_tree, mutate_number, mutate_kind, mutate_text, mutate_weights]
)
def test_a_mutation_gives_a_result_or_our_error(tmp_path, mutate, count):
    errors = {}
    for seed in range(count):
        net = Copy(tmp_path)
        text = mutate(net, random.Random(seed))
        try:
            net.load(text).run([X])
        except PlaceopsError as error:
            errors[seed] = error
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert 0 < len(errors) < count
    for error in errors.values():
        assert not isinstance(error, MemoryError)
        assert_readable(error)
