"""`load` for torch.export's programs, in memory and from files, against eager torch."""

import collections
import json
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import placeops
from placeops import InvalidArgumentError, NotFoundError, load, to_numpy
from placeops.cli import main
from tests.support import run_python

pytestmark = pytest.mark.peers

MODEL, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


@pytest.fixture(scope="module")
def save(torch, tmp_path_factory):
    def write(program):
        if torch.__version__ < "2.9":
            pytest.skip("this torch saves its weights in a pickle")
        torch.export.save(program, path := tmp_path_factory.mktemp("saved") / "model.pt2")
        return path

    return write


@pytest.fixture(params=["memory", "file"])
def opened(request, save):
    return load if request.param == "memory" else lambda program: load(save(program))


@pytest.fixture(scope="module")
def module(torch):
    """Makes a module of a function of `self` and the inputs. Other tensors become constants."""

    def make(forward, buffers=(), **attributes):
        made = type("Net", (torch.nn.Module,), {"forward": forward})()
        for name, x in dict(buffers).items():
            made.register_buffer(name, x, persistent=not name.startswith("scratch"))
        for name, x in attributes.items():
            setattr(made, name, x)
        return made

    torch.manual_seed(0)
    return make


@pytest.fixture(scope="module")
def export(torch):
    def run(net, *inputs, sizes=None, strict=False, **named):
        return torch.export.export(net, inputs, named, dynamic_shapes=sizes, strict=strict)

    return run


def assert_same(ours, theirs, tolerance=1e-5):
    assert list(ours) == list(theirs)
    for name, x in theirs.items():
        found, wanted = to_numpy(ours[name]), to_numpy(x.detach())
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_allclose(
            found.astype(float), wanted.astype(float), tolerance, tolerance, err_msg=name
        )


@pytest.mark.filterwarnings("ignore:No complete tensor found")
def test_every_kind_of_weight(torch, nn, module, export, opened):
    def forward(self, ids):
        x = self.embedding(ids) @ self.turned * self.scratch + self.constant + torch.tensor(2.0)
        return self.head(x.where(self.mask, self.narrow.float())) + self.turned.t().view(-1)[:5]

    net = module(
        forward,
        {
            "scratch": torch.randn(1).expand(4),
            "mask": torch.tensor([True, False, True, False]),
            "narrow": torch.randn(4).bfloat16(),
            "nothing": torch.empty(0, 3),
        },
        embedding=nn.Embedding(5, 4),
        head=nn.Linear(4, 5),
        turned=nn.Parameter(torch.randn(4, 4).t()),
        constant=torch.randn(12)[3::2][:4],
    )
    net.head.weight, ids = net.embedding.weight, torch.tensor([[0, 4, 2]])
    model, expected = opened(export(net, ids)), net(ids)
    state = {name: x.clone() for name, x in net.state_dict().items() if x.is_floating_point()}
    with torch.no_grad():
        for x in (*net.parameters(), net.narrow, net.constant):
            x += 1
    assert_same(model.run([ids]), {"output": expected})
    assert_same(
        {name: model.weights[name] for name in sorted(model.weights)},
        dict(sorted(state.items())),
        0,
    )
    assert model.weights["head.weight"] is model.weights["embedding.weight"]
    net.constant -= 1
    changed = {
        k: x.detach() for k, x in net.state_dict().items() if k in state and k != "head.weight"
    }
    assert_same(model.run([ids], weights=changed), {"output": net(ids)})


def test_names_of_nested_arguments_and_results(torch, module, export, opened):
    ends = collections.namedtuple("Ends", "low high")
    torch.utils._pytree._register_namedtuple(ends, serialized_type_name=f"Ends{id(ends)}")

    def forward(self, X, pair, *rest, scale, mode, absent):  # noqa: N803
        y = X * scale + pair["b"][0] if mode == "sum" else X
        return {"y": y, "more": (None, rest[0], y), "rows": X.shape[0], "ends": ends(X - 1, X + 1)}

    a, b, c = torch.randn(3, 2, 3)
    model = opened(export(module(forward), a, {"b": [b]}, c, scale=3, mode="sum", absent=None))
    y, rows = a * 3 + b, torch.tensor(2)
    assert_same(
        model.run({"X": a, "pair.b.0": b, "rest_0": c}),
        {"y": y, "more.1": c, "more.2": y, "rows": rows, "ends.low": a - 1, "ends.high": a + 1},
    )


def test_ranges_and_equal_and_derived_sizes(torch, module, export, opened):
    net = module(lambda self, x, y, z: (x.view(-1, 2).sum(1) + y[1:], z * x.shape[0]))
    half = torch.export.Dim("half", min=3, max=9)
    sizes = {0: 2 * half}, {0: half + 1}, {0: 2 * half}
    model = opened(export(net, *map(torch.randn, (8, 5, 8)), sizes=sizes))
    assert [x.shape for x in model.inputs.values()] == [(-1,)] * 3
    for lengths in [(6, 4, 6), (18, 10, 18)]:
        inputs = list(map(torch.randn, lengths))
        assert_same(
            model.run(inputs), dict(zip(["output.0", "output.1"], net(*inputs), strict=True))
        )
    assert model.why_traced() == ["the first call"]
    for lengths, words in {
        (20, 11, 20): "<= ",
        (4, 3, 4): ">= ",
        (7, 4, 7): r"x.shape\[0\] is 7",
        (8, 4, 8): r"y.shape\[0\] is 4",
        (8, 5, 6): r"z.shape\[0\] is 6",
    }.items():
        with pytest.raises(InvalidArgumentError, match=f"holds only if .*{words}"):
            model.run(list(map(torch.randn, lengths)))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_branch_that_the_export_took_is_guarded(torch, module, export, opened, strict):
    if torch.__version__ < "2.9":
        pytest.skip("this torch keeps no guards, and has no dynamic integers")

    def forward(self, given, count, *rest):
        x = given["x"]
        return x * count if x.shape[0] % 3 == 0 and rest[0].shape[0] != 4 and count != 7 else -x

    free, x = torch.export.Dim.DYNAMIC, torch.randn(9)
    sizes = {"x": {0: free}}, free, ({0: free},)
    model = opened(
        export(module(forward), {"x": x[:6]}, 1, torch.ones(5), sizes=sizes, strict=strict)
    )
    for count in (0, 5):
        assert_same(model.run([x, count, x[:1]]), {"output": x * count})
    for inputs in [[x[:8], 5, x], [x, 7, x], [x, 5, x[:4]]]:
        with pytest.raises(InvalidArgumentError, match="holds only if"):
            model.run(inputs)


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
@pytest.mark.parametrize("functional", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_it_writes_to_comes_back_as_outputs(torch, nn, module, export, opened, functional):
    def forward(self, x):
        x[0] += 1
        return self.norm(x)

    net, x = module(forward, norm=nn.BatchNorm1d(3)), torch.randn(4, 3)
    program = export(net, x.clone())
    model, state = opened(program.run_decompositions({}) if functional else program), {}
    for _ in range(2):
        outputs = model.run([x], weights=state)
        expected = {"output": net(x), "updated.x": x}
        expected |= {f"updated.{name}": each for name, each in net.named_buffers()}
        assert_same(dict(sorted(outputs.items())), dict(sorted(expected.items())))
        state = {name: outputs[f"updated.{name}"] for name, _ in net.named_buffers()}


def test_a_write_to_memory_that_two_buffers_share_is_refused(torch, module, export, opened):
    whole = torch.zeros(4)
    net = module(lambda self, x: self.a.add_(x)[:2] + self.b, {"a": whole, "b": whole[1:3]})
    with pytest.raises(InvalidArgumentError, match="writes to 'a', which shares memory"):
        opened(export(net, torch.ones(4)))


def test_torch_s_choice_of_a_library_limits_no_size(torch, nn, export):
    net, sizes = nn.Conv2d(1, 1, 3), ({0: torch.export.Dim("batch")},)
    model, x = load(export(net, torch.ones(2, 1, 3, 3), sizes=sizes)), torch.randn(3000, 1, 3, 3)
    assert model.program([x]).instructions
    assert torch.backends.mkldnn.enabled


def test_a_constant_that_a_decomposition_makes(torch, module, export):
    net = module(lambda self, x: torch.nn.functional.affine_grid(x, [1, 1, 1, 2], False))
    x = torch.randn(1, 2, 3)
    assert_same(load(export(net, x)).run([x]), {"output": net(x)})


def test_arithmetic_on_sizes_in_floats(torch, module, export, opened):
    net = module(lambda self, x: x / x.shape[0] ** 0.5 + torch.sym_sqrt(x.shape[0]))
    model = opened(export(net, torch.ones(4), sizes=({0: torch.export.Dim("length")},)))
    assert_same(model.run([x := torch.randn(7)]), {"output": net(x)})


def test_no_grad_and_autocast(torch, nn, module, export, opened):
    def forward(self, x):
        with torch.no_grad():
            y = self.linear(x)
        with torch.autocast("cpu", torch.bfloat16):
            return y, self.linear(x)

    net, x = module(forward, linear=nn.Linear(3, 2)), torch.randn(4, 3)
    outputs, (wide, narrow) = opened(export(net, x)).run([x]), net(x)
    assert_same({"y": outputs["output.0"]}, {"y": wide})
    assert_same({"y": outputs["output.1"]}, {"y": narrow}, 2**-7)


def test_branches_and_sizes_that_depend_on_data(torch, module, export, opened):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: x - 1, (x,))
        return torch.cond(x.shape[0] > 3, lambda y: y + 5, lambda y: -y, (y,))[x > 0]

    sizes = ({0: torch.export.Dim("length")},)
    model = opened(export(module(forward), torch.randn(5), sizes=sizes))
    for values in ([1.0, -2, 3, 4], [1.0, -9, 2]):
        x = torch.tensor(values)
        y = x * 2 if x.sum() > 0 else x - 1
        assert_same(model.run([x]), {"output": (y + 5 if len(x) > 3 else -y)[x > 0]})


def test_all_that_is_lacking_is_listed(torch, module, export, opened):
    net = module(lambda self, x: (torch.special.airy_ai(x), torch.special.bessel_y0(x)))
    with pytest.raises(NotFoundError, match=r"airy_ai.*bessel_y0"):
        opened(export(net, torch.ones(2)))


def test_what_is_no_program_or_has_no_values_is_refused(torch, nn, export, opened):
    with pytest.raises(InvalidArgumentError, match=r"got Linear.\n.*torch.export.export"):
        load(nn.Linear(2, 2))
    program = export(nn.Linear(2, 2, device="meta"), torch.ones(2, device="meta"))
    with pytest.raises(InvalidArgumentError, match="meta tensor"):
        opened(program)


@pytest.mark.slow
def test_our_ops_in_another_process(torch, module, export, save, run_op, tmp_path):
    def forward(self, x):
        return run_op("silu", run_op("concat", [x, x * 2, x], axis=1))

    path = save(export(module(forward), torch.ones(1, 1)))
    (file := tmp_path / "model.pickle").write_bytes(pickle.dumps(load(path)))
    expected = torch.nn.functional.silu(torch.tensor([1.0, 2, 1]))
    for source in (f"placeops.load({str(path)!r})", f"pickle.load(open({str(file)!r}, 'rb'))"):
        code = f"import pickle, placeops; print(*{source}.run([[[1.0]]])['output'][0])"
        np.testing.assert_allclose(list(map(float, run_python(code).split())), expected, 1e-6)


@pytest.fixture(scope="module")
def small(torch, module, export, save):
    """A module, and its file."""
    net = module(lambda self, x: self.linear(x).relu(), linear=torch.nn.Linear(3, 2))
    sizes = ({0: torch.export.Dim("rows", min=4, max=8)},)
    return net, save(export(net, torch.ones(5, 3), sizes=sizes))


def test_it_pickles_and_then_needs_no_torch(torch, small, tmp_path):
    net, path = small
    (file := tmp_path / "model.pickle").write_bytes(pickle.dumps(load(path)))
    code = f"""
import pickle, sys
model = pickle.load(open({str(file)!r}, "rb"))
print(*model.run([[[1.0, 2.0, 3.0]] * 4])["output"][0], "torch" in sys.modules)
"""
    *values, has_torch = run_python(code).split()
    expected = net(torch.tensor([1.0, 2, 3])).detach()
    np.testing.assert_allclose(list(map(float, values)), expected, 1e-5)
    assert has_torch == "False"


def test_threads_load_at_once_whatever_modes_they_are_in(torch, small):
    def run(mode):
        with mode:
            return load(small[1]).run([x])

    x = torch.randn(4, 3)
    modes = [torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), torch.no_grad()]
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(run, modes):
            assert_same(outputs, {"output": small[0](x)})
    assert torch.backends.mkldnn.enabled


def test_run_takes_the_sizes_of_the_example(small, capsys):
    assert main(["run", str(small[1])]) == 0
    assert "'output': float32[5, 2]" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "bench"])
def test_check_and_bench(small, capsys, command):
    assert main([command, "--place", "cpu", "--model", str(small[1])]) == 0
    assert "whole model" in capsys.readouterr().out.lower()


# Files that are damaged, or hold code


@pytest.fixture
def edited(small, tmp_path):
    """A copy of the small file. An edit is bytes, None to remove, or a function of the JSON."""

    def write(edits, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(small[1]) as file:
            members = {x.partition("/")[2]: file.read(x) for x in file.namelist()}
        for name, edit in edits.items():
            if callable(edit):
                edit(tree := json.loads(members[name]))
                edit = json.dumps(tree).encode()
            members[name] = edit
        with zipfile.ZipFile(path := tmp_path / "edited.pt2", "w", compression) as file:
            for name, data in members.items():
                if data is not None:
                    file.writestr(f"model/{name}", data)
        return path

    return write


def graph(program):
    return program["graph_module"]["graph"]


def weight(**fields):
    """An edit of the 2 x 3 weight."""
    fields = {k: [{"as_int": n} for n in x] if type(x) is list else x for k, x in fields.items()}
    return {WEIGHTS: lambda x: x["config"]["linear.weight"]["tensor_meta"].update(fields)}


def calling(target, *arguments):
    inputs = [{"name": "", "arg": x, "kind": 1} for x in arguments]
    node = {"target": target, "inputs": inputs, "outputs": [{"as_none": True}]}
    return {MODEL: lambda x: graph(x)["nodes"].append(node)}


def test_ops_that_torch_has_not_been_told_of(torch, small, edited, scratch_registry):
    slots = {"inputs": [placeops.Input("x")], "outputs": [placeops.Output("out")]}
    placeops.register_op("saved_twice", dtypes=["float32"], infer_shape=lambda x: x.shape, **slots)
    placeops.register_kernel("saved_twice", device="cpu", dtypes=["float32"])(lambda _, x: 2 * x)

    def replacing_relu(name, count):
        def edit(program):
            last = graph(program)["nodes"][-1]
            last.update(target=f"torch.ops.{name}.default", inputs=last["inputs"] * count)

        return load(edited({MODEL: edit}))

    y = small[0].linear(x := torch.randn(4, 3))
    assert_same(replacing_relu("placeops_user.saved_twice", 1).run([x]), {"output": 2 * y})
    assert_same(replacing_relu("placeops.concat_11", 11).run([x]), {"output": y.repeat(11, 1)})
    with pytest.raises(NotFoundError, match="unheard_of"):
        replacing_relu("placeops_user.unheard_of", 1)


def test_no_code_in_a_file_is_run(torch, small, edited, tmp_path):
    mark = tmp_path / "mark"
    code, name = f"open({str(mark)!r}, 'w')", {"as_string": str(mark)}
    pickled = f"cbuiltins\nopen\n(V{mark}\nVw\ntR.".encode()

    def size(program):
        graph(program)["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = code

    def stored(config):
        config["config"]["linear.weight"].update(use_pickle=True, path_name="pickled")

    for edits, words in [
        (
            {WEIGHTS: stored, "data/weights/pickled": pickled},
            "'linear.weight' is stored as a pickle",
        ),
        ({"data/weights/model.pt": pickled}, r"in a pickle.*\n.*torch.export.load"),
        ({"data.pkl": pickled}, "pickle from torch.save"),
        ({MODEL: None, "data/aotinductor/model/model.so": b""}, "AOTInductor"),
        ({MODEL: size}, "a size depends on"),
        ({MODEL: lambda x: x.update(guards_code=[code])}, "a size depends on"),
        (
            {MODEL: lambda x: x["range_constraints"].update({code: {"min_val": 3, "max_val": 4}})},
            "a size depends on",
        ),
        (calling("torch.save", {"as_int": 1}, name), "not implemented:\n'torch.save'"),
        (calling("torch.ops.aten.save.default", {"as_int": 1}, name), "'aten.save.default'"),
        (calling("torch.ops.aten.from_file.default", name), "'aten.from_file.default'"),
        (calling("torch.ops.aten._print.default", name), "'aten._print.default'"),
        (calling("torch.ops.aten.manual_seed.default", {"as_int": 1}), "'aten.manual_seed"),
        (calling("torch.ops.aten.__class__.__init__"), "'aten.__class__"),
        (calling("_operator.call", name), "'_operator.call'"),
    ]:
        with pytest.raises((InvalidArgumentError, NotFoundError), match=words):
            load(edited(edits))

    def names(program):
        renamed = json.dumps(program).replace('"relu"', json.dumps(f"y = {code}; y"))
        program.update(json.loads(renamed))
        program["graph_module"]["module_call_graph"][0]["signature"]["forward_arg_names"] = [code]

    model, x = (
        load(edited({MODEL: names, "data/sample_inputs/model.pt": pickled})),
        torch.ones(4, 3),
    )
    assert_same(model.run({code: x}), {"output": small[0](x)})
    assert not mark.exists()
    pickle.loads(pickled).close()
    assert mark.exists()


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"archive_format": None}, "not a whole .pt2 archive"),
        ({"archive_version": b"1"}, "has version"),
        ({"byteorder": b"big"}, "little-endian"),
        ({MODEL: b'{"graph'}, "damaged"),
        ({MODEL: b"[" * 100_000}, "damaged"),
        ({MODEL: lambda x: x["schema_version"].update(major=9)}, "schema has version 9"),
        ({MODEL: lambda x: graph(x)["nodes"].reverse()}, "read before anything makes it"),
        ({WEIGHTS: lambda x: x["config"].pop("linear.bias")}, "does not hold.*linear.bias"),
        ({"data/weights/weight_0": None}, "no 'data/weights/weight_0'"),
        ({"data/weights/weight_0": b"1234"}, "of a storage that has 4"),
        (weight(strides=[4, 1]), "byte 28 of a storage that has 24"),
        (weight(storage_offset={"as_int": 1}), "byte 28 of a storage that has 24"),
        (weight(strides=[-3, 1]), "no tensor can have"),
        (weight(sizes=[2**20, 2**20], strides=[0, 0]), "all that this file holds may take"),
        (weight(sizes=[3, 2], strides=[2, 1]), "cannot trace"),
        (weight(dtype=35), "uint64"),
        (calling("_operator.pow", {"as_int": 10}, {"as_int": 10**12}), "exponent above 64"),
        (calling("_operator.mul", {"as_string": "a"}, {"as_int": 10**12}), "not a number"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_damaged_file_is_refused(edited, edits, words):
    with pytest.raises(
        (InvalidArgumentError, NotFoundError), match=f"(?s)cannot load.*{words}"
    ) as e:
        load(edited(edits))
    assert len(str(e.value).splitlines()) <= 5


def test_files_that_are_not_whole_archives(small, edited, tmp_path):
    data, path = small[1].read_bytes(), tmp_path / "other.pt2"
    position = data.index(to_numpy(small[0].linear.weight.detach()).tobytes())
    for content, words in [
        (b"", "cut short"),
        (data[:-100], "cut short"),
        (data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :], "CRC"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InvalidArgumentError, match=words):
            load(path)
    with zipfile.ZipFile(path, "w") as file:  # as torch 2.6 has it
        file.writestr("serialized_exported_program.json", "{}")
    with pytest.raises(InvalidArgumentError, match=r"in a pickle.*\n.*torch.export.load"):
        load(path)
    assert load(edited({}, zipfile.ZIP_DEFLATED)).outputs == ("output",)
    with pytest.raises(InvalidArgumentError, match="all that this file holds may take"):
        load(edited({"data/weights/weight_0": bytes(2**26 + 2**20)}, zipfile.ZIP_DEFLATED))
    with pytest.raises(InvalidArgumentError, match=r"(?i)no such file"):
        load(tmp_path / "absent.pt2")
