"""Checks a kernel in KernelBench's form: a `ModelNew` against a `Model` and its inputs.

Real problems have inputs of gigabytes. So the reference's sizes are first halved, one at a time,
on tensors that hold no data, for as long as it still runs and is too large.
"""

import __future__

import ast
import contextlib
import copy
import io
import linecache
import math
import operator
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from placeops.registry import (
    BackendUnavailableError,
    InvalidArgumentError,
    is_integer,
    listed,
    reason_of,
    require,
)

from .files import read_text
from .function import check_function
from .reports.report import Report
from .runners.sweep import CheckInterrupted

_REFERENCE_NAMES = ("Model", "get_inputs", "get_init_inputs")
_MOST_ELEMENTS = 2**20
_MOST_WORK = 2**25
"""In elements made, with 32 floating-point operations counted as one."""
_MOST_CALLS = 2000
_MOST_TRIED = 2**22
"""The largest tensor that is allocated to try sizes on real values."""
_MOST_UNASKED = 2**28
_LEAST_GROUP = 16
_ALIGNMENT = 128
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
}


# The files


def _names(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """The global names that a statement binds, and those that it may read."""
    nodes = list(ast.walk(statement))
    read = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)}
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}, read
    bound = {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    bound |= {x.name for x in nodes if isinstance(x, ast.FunctionDef | ast.ClassDef)}
    return bound | {
        x.asname or x.name.split(".")[0] for x in nodes if isinstance(x, ast.alias)
    }, read


def _reached(body: Sequence[ast.stmt], roots: Iterable[str]) -> set[str]:
    names, reached = [_names(each) for each in body], set(roots)
    while more := {x for bound, read in names if bound & reached for x in read} - reached:
        reached |= more
    return reached


def _without_kernel(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Leaves out what only ModelNew needs, which may compile an extension each time it is run."""
    needed = _reached(body, _REFERENCE_NAMES)
    theirs, absent, kept = _reached(body, ["ModelNew"]), set[str](), []
    for statement in body:
        bound, read = _names(statement)
        if not bound & needed and (bound & theirs or read & absent):
            absent |= bound
        else:
            kept.append(statement)
    return kept


class _File:
    """A Python file of any name, which can be run many times."""

    def __init__(self, path: str | os.PathLike[str], role: str) -> None:
        self.name, self.path, self.module = (
            os.fspath(path),
            Path(path).resolve(),
            f"placeops_{role}",
        )
        source = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
        # Triton and tracebacks read the source through this cache.
        lines = [f"{line}\n" for line in source.split("\n")]
        linecache.cache[str(self.path)] = len(source), None, lines, str(self.path)
        with self.blamed("import"):
            self.body = ast.parse(source, self.path).body
            flags = compile(source, self.path, "exec").co_flags
        self._flags = flags & __future__.annotations.compiler_flag

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [x for x in frames if x.filename == str(self.path)]
            where = "".join(f"\nLine {x.lineno}: {x.line}" for x in own[-1:])
            raise InvalidArgumentError(
                f"cannot {action} {self.name}.{where}\n{reason_of(error)}"
            ) from error

    def run(
        self,
        body: Sequence[ast.stmt],
        mode: Callable[[], Any] = contextlib.nullcontext,
        replaced: Mapping[str, tuple[Any, Any]] | None = None,
    ) -> dict[str, Any]:
        """Runs the statements. `replaced` has the old and new values of constants."""
        module = sys.modules[self.module] = ModuleType(self.module)
        module.__file__, names = str(self.path), vars(module)
        for statement in body:
            code = compile(ast.Module([statement], []), self.path, "exec", self._flags)
            # An imported module outlives this run, so it must get real tensors.
            with contextlib.nullcontext() if _imports(statement) else mode():
                exec(code, names)
            for name, (old, new) in (replaced or {}).items():
                if (
                    name in _names(statement)[0]
                    and _is_size(names.get(name))
                    and names[name] == old
                ):
                    names[name] = copy.copy(new)
        return names

    def require_names(self, names: Mapping[str, Any], wanted: Sequence[str]) -> None:
        lacking = [each for each in wanted if not callable(names.get(each))]
        require(
            not lacking,
            f"{self.name} does not define {listed(lacking)}.\nThe reference file comes first, with "
            f"{listed(_REFERENCE_NAMES)}; the kernel file has ModelNew.",
        )


def _imports(statement: ast.stmt) -> bool:
    is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
    return not is_definition and any(isinstance(x, ast.alias) for x in ast.walk(statement))


def _is_size(value: Any) -> bool:
    return all(map(_is_size, value)) if type(value) in (list, tuple) else type(value) is int


def _forget_shared_siblings(reference: Path, kernel: Path) -> None:
    """Lets the kernel import its own `utils`, if the reference has imported another."""
    for name, module in list(sys.modules.items() if reference != kernel else ()):
        top, origin = name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        for entry in (top, f"{top}.py") if isinstance(origin, str) else ():
            if Path(str(origin)).is_relative_to(reference / entry) and (kernel / entry).exists():
                del sys.modules[name]


# The sizes in the reference


class _Knob(NamedTuple):
    """The literals of one value, which change together."""

    value: int
    is_batch: bool
    """A batch is cut first and furthest, since a kernel is least likely to have it built in."""

    @property
    def least(self) -> int:
        return 2 if self.is_batch else 8


_Sizes: TypeAlias = dict[_Knob, int]


def _constant(node: ast.AST) -> int | None:
    """The value of an integer literal, or of arithmetic on those, such as 2**20."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else None
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        left, right = _constant(node.left), _constant(node.right)
        is_power = isinstance(node.op, ast.Pow | ast.LShift)
        if left is not None and right is not None and (not is_power or 0 <= right < 64):
            return _OPERATORS[type(node.op)](left, right)
    return None


class _Resize(ast.NodeTransformer):
    """Puts sizes in place of their literals, and finds what each is called."""

    def __init__(self, sizes: _Sizes) -> None:
        self.sizes, self._label = sizes, ""
        self.labels: dict[_Knob, dict[str, None]] = {}

    def _visit_as(self, label: str, node: ast.AST) -> Any:
        outer, self._label = self._label, label
        node, self._label = self.visit(node), outer
        return node

    def visit(self, node: ast.AST) -> Any:
        if (value := _constant(node)) is not None:
            knob = _Knob(value, "batch" in self._label.lower())
            if value < 2 * knob.least:
                return node
            self.labels.setdefault(knob, {})[self._label] = None
            return ast.copy_location(ast.Constant(self.sizes.get(knob, value)), node)
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)) if len(names) == len(values):
                values[:] = map(self._visit_as, map(ast.unparse, names), list(values))
            case ast.Assign([ast.Name(name), *_]) | ast.AnnAssign(ast.Name(name)) if node.value:
                node.value = self._visit_as(name, node.value)
            case _:
                self.generic_visit(node)
        return node

    def apply(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        """Classes stay as they are, and so do functions that do not make the inputs."""
        makers = _reached(body, _REFERENCE_NAMES[1:])
        return [
            each
            if isinstance(each, ast.ClassDef)
            or (isinstance(each, ast.FunctionDef) and each.name not in makers)
            else self.visit(copy.deepcopy(each))
            for each in body
        ]


def _halves(size: int) -> list[int]:
    """About half: first as aligned or as ragged as the size is, then exactly."""
    half, unit = size // 2, min(size & -size, _ALIGNMENT)
    alike = half if half < unit else (half // unit * unit) | (unit % _ALIGNMENT)
    return list(dict.fromkeys([alike, half]))


def _smaller(knob: _Knob, sizes: _Sizes) -> list[int]:
    """The values to try. The checker keeps equal sizes equal, so one that is taken comes last."""
    size, halves = sizes[knob], _halves(sizes[knob])
    nearby = [*halves, _halves(max(halves[0], 2))[0], size // 64 * 24]
    free = [x for x in nearby if x >= knob.least and x not in sizes.values()]
    return [x for x in dict.fromkeys(free[:1] + halves) if x >= knob.least]


# What the reference costs


class _TooLongError(Exception):
    pass


@dataclass
class _Cost:
    """What a run of the reference made, up to its end or its error."""

    largest: int = 0
    oversized: int = 0
    """The elements of all tensors that are too large."""
    work: int = 0
    setup: int = 0
    """The work before the forward pass."""
    calls: int = 0
    """Those of the forward pass."""
    has_run: bool = False
    has_dropout: bool = False
    group: float = math.inf
    """The fewest elements in a group of a group norm, whose result is trivial if they are few."""
    given: set[int] = field(default_factory=set)
    """The sizes of the inputs and the parameters."""
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def is_slow(self) -> bool:
        return self.work > _MOST_WORK or self.calls >= _MOST_CALLS

    def is_sound_after(self, old: "_Cost", kept: set[int]) -> bool:
        gets_as_far = self.has_run or (not old.has_run and self.calls >= old.calls)
        keeps_groups = self.group >= min(old.group, _LEAST_GROUP)
        return gets_as_far and keeps_groups and old.given & kept <= self.given

    def improves_on(self, old: "_Cost") -> bool:
        if old.calls >= _MOST_CALLS and not old.has_run:  # only its start was counted
            return self.has_run or self.setup < old.setup
        return self.oversized < old.oversized or (old.is_slow and self.work < 0.95 * old.work)


def _off_cuda(torch: Any) -> Any:
    """A mode in which what is sent to CUDA stays on the CPU."""

    def moved(x: Any) -> Any:
        return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x

    class OffCuda(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is torch.Tensor.cuda:
                return args[0]
            return func(*map(moved, args), **{k: moved(x) for k, x in (kwargs or {}).items()})

    return OffCuda()


def _meter(torch: Any, cost: _Cost) -> Any:
    """A mode that adds up the cost. A tensor of over `most_real` elements gets no memory."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves, tree_map_only
    from torch.utils.flop_counter import flop_registry

    def tensors(tree: Any) -> list[Any]:
        return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]

    def on_meta(func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        return func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))

    class Meter(TorchDispatchMode):  # type: ignore[misc]
        most_real, is_forward = 0, False

        def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
            if not self.most_real or any(x.is_meta for x in tensors((args, kwargs))):
                return on_meta(func, args, kwargs)
            with contextlib.suppress(Exception):  # its shape may depend on the values
                if not (func.is_view or func._schema.is_mutable):
                    result = on_meta(func, args, kwargs)
                    if any(x.numel() > self.most_real for x in tensors(result)):
                        return result
            return func(*args, **kwargs)

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if cost.calls >= _MOST_CALLS and not self.most_real:
                raise _TooLongError
            result, name = self._call(func, args, kwargs or {}), func.overloadpacket.__name__
            if func.is_view:
                return result
            cost.calls += self.is_forward
            for count in (x.numel() for x in tensors(result)):
                cost.largest, cost.work = max(cost.largest, count), cost.work + count
                cost.oversized += count * (count > _MOST_ELEMENTS)
            if flops := flop_registry.get(func.overloadpacket):
                cost.work += flops(*args, **kwargs or {}, out_val=result) // 32
            if name == "native_group_norm":
                cost.group = min(cost.group, args[4] * args[5] // args[6])
            cost.has_dropout |= self.is_forward and name.startswith(("bernoulli", "native_dropout"))
            return result

    return Meter()


def _measure(torch: Any, file: _File, sizes: _Sizes, *, on_values: bool = False) -> _Cost:
    cost = _Cost()
    meter = _meter(torch, cost)

    @contextlib.contextmanager
    def mode() -> Iterator[None]:
        with torch.no_grad(), _off_cuda(torch), meter:
            yield

    # Constructors often read small tensors, such as a schedule of rates.
    meter.most_real = _MOST_TRIED if on_values else 2**12
    with (
        contextlib.suppress(Exception, SystemExit),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.manual_seed(0)
        names = file.run(_Resize(sizes).apply(file.body), mode)
        cost.constants = {name: copy.deepcopy(x) for name, x in names.items() if _is_size(x)}
        with mode():
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
        arrays = [x for x in (*inputs, *model.parameters()) if torch.is_tensor(x)]
        cost.given = {size for x in arrays for size in x.shape}
        if not on_values:
            model, inputs, meter.most_real = model.to("meta"), _moved(torch, inputs, "meta"), 0
        meter.is_forward, cost.setup = True, cost.work
        with mode():
            model(*inputs)
        cost.has_run = True
    return cost


def _moved(torch: Any, values: Iterable[Any], device: str) -> tuple[Any, ...]:
    from torch.utils._pytree import tree_map_only

    return tuple(tree_map_only(torch.Tensor, lambda x: x.to(device), list(values)))


class _Scaler:
    """Searches for sizes at which the reference is small and quick."""

    def __init__(self, torch: Any, file: _File, kept: set[int]) -> None:
        self._torch, self._file, self._kept = torch, file, kept
        finder = _Resize({})
        finder.apply(file.body)
        self.labels, self.full = finder.labels, {knob: knob.value for knob in finder.labels}
        self._costs: dict[tuple[Any, ...], _Cost] = {}

    def cost(self, sizes: _Sizes, on_values: bool = False) -> _Cost:
        if (key := (on_values, *sizes.values())) not in self._costs:
            self._costs[key] = _measure(self._torch, self._file, sizes, on_values=on_values)
        return self._costs[key]

    def _step(
        self, knob: _Knob, sizes: _Sizes, free: list[_Knob], on_values: bool
    ) -> _Sizes | None:
        old = self.cost(sizes, on_values)
        alone = [{knob: value} for value in _smaller(knob, sizes)]
        # Some sizes are tied, as features are to their groups.
        others = [x for x in free if x != knob and sizes[x] >= 2 * x.least]
        pairs = [{knob: sizes[knob] // 2, x: sizes[x] // 2} for x in others]
        for change in alone + pairs if sizes[knob] >= 2 * knob.least else ():
            if (new := self.cost(sizes | change, on_values)).is_sound_after(old, self._kept):
                return sizes | change if new.improves_on(old) else None
        return None

    def _descend(self, sizes: _Sizes, frozen: _Knob | None, on_values: bool) -> _Sizes:
        free = [x for x in sizes if x != frozen and x.value not in self._kept]
        useful = list(free)
        while useful and ((cost := self.cost(sizes, on_values)).oversized or cost.is_slow):
            knob = max(useful, key=lambda x: sizes[x] * (16 if x.is_batch else 1))
            if smaller := self._step(knob, sizes, free, on_values):
                sizes = smaller
            else:
                useful.remove(knob)
        return sizes

    def _search(self, frozen: _Knob | None) -> tuple[_Sizes, bool]:
        """Small sizes, and whether the reference seems to take them."""
        sizes = self._descend(self.full, frozen, on_values=False)
        if sizes == self.full or self.cost(sizes).largest > _MOST_TRIED:
            return sizes, self.cost(sizes).has_run or sizes == self.full
        if not self.cost(sizes).has_run:  # as when a shape depends on values
            sizes = self._descend(sizes, frozen, on_values=True)
        return sizes, self.cost(sizes, on_values=True).has_run

    def choose(self) -> _Sizes:
        """Only values show some limits, such as an index's. Then each size in turn is kept."""
        first, works = self._search(None)
        changed = [] if works else [x for x in first if first[x] != x.value]
        return next((sizes for sizes, works in map(self._search, changed) if works), first)

    def describe(self, sizes: _Sizes) -> str:
        return ", ".join(
            f"{'='.join([*filter(None, self.labels[knob]), str(knob.value)])} was run as {size}"
            for knob, size in sizes.items()
            if size != knob.value
        )


# The check


def _has_dropout(torch: Any, model: Any) -> bool:
    base = torch.nn.modules.dropout._DropoutNd
    rates = (x.p if isinstance(x, base) else getattr(x, "dropout", 0) for x in model.modules())
    return any(isinstance(rate, int | float) and rate > 0 for rate in rates)


@contextlib.contextmanager
def _one_thread(torch: Any) -> Iterator[None]:
    """OpenMP's threads do not survive a fork, so none may start before the kernel's child does."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


def _build(torch: Any, kind: Any, arguments: Any, seed: int, device: str) -> Any:
    torch.manual_seed(seed)
    model = kind(*copy.deepcopy(arguments))
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{type(model).__name__} is not a torch.nn.Module")
    return model.to(device)


class _Problem(NamedTuple):
    model: Any
    model_new: Any
    inputs: tuple[Any, ...]
    keep_sizes: list[int]
    notes: list[str]


def _load(
    torch: Any, reference: _File, kernel: _File, seed: int, kept: set[int], full_size: bool
) -> _Problem:
    device, notes = "cuda" if torch.cuda.is_available() else "cpu", []
    mode = contextlib.nullcontext if device == "cuda" else lambda: _off_cuda(torch)
    sys.path.insert(0, str(reference.path.parent))
    scaler = _Scaler(torch, reference, kept)
    sizes = scaler.full if full_size else scaler.choose()
    full, cost = scaler.cost(scaler.full), scaler.cost(sizes)
    require(
        full_size or cost.largest <= _MOST_UNASKED,
        f"cannot scale {reference.name} down: a tensor still has {cost.largest:,} elements.\n"
        "Give its sizes as integers outside its classes, or run it as it is with --full-size.",
    )
    if sizes != scaler.full:
        notes.append(f"the full sizes: {scaler.describe(sizes)} (see --keep-size, --full-size)")
    constants = full.constants.keys() & cost.constants.keys()
    pairs = {name: (full.constants[name], cost.constants[name]) for name in constants}

    with reference.blamed("import"):
        torch.manual_seed(seed)
        names = reference.run(_Resize(sizes).apply(reference.body), mode)
    reference.require_names(names, _REFERENCE_NAMES)
    with reference.blamed("build Model of"), mode():
        arguments = names["get_init_inputs"]()
        model = _build(torch, names["Model"], arguments, seed, device)
    with reference.blamed("get the inputs of"), mode():
        torch.manual_seed(seed + 1)  # or they would repeat the first weight
        if not isinstance(inputs := names["get_inputs"](), list | tuple):
            raise TypeError(f"get_inputs must return a list, not {type(inputs).__name__}")
        inputs = _moved(torch, inputs, device)

    _forget_shared_siblings(reference.path.parent, kernel.path.parent)
    sys.path.insert(0, str(kernel.path.parent))
    with kernel.blamed("import"):
        torch.manual_seed(seed)
        names = kernel.run(kernel.body, replaced={k: x for k, x in pairs.items() if x[0] != x[1]})
    kernel.require_names(names, ["ModelNew"])
    with kernel.blamed(f"build ModelNew{', at smaller sizes,' * (sizes != scaler.full)} of"):
        model_new = _build(torch, names["ModelNew"], arguments, seed, device)
    if cost.has_dropout or _has_dropout(torch, model):
        model, model_new = model.eval(), model_new.eval()
        notes.append("training mode: the Model has dropout, so both ran in eval mode")
    if device == "cpu" and "triton" in names:
        notes.append("compiled Triton: there is no GPU, so its interpreter ran the kernels")
    # check_function refuses a size that no input has, though it may have been one to scale.
    unseen = {x.value for x in sizes} | cost.given
    unseen -= {size for x in inputs if torch.is_tensor(x) for size in x.shape}
    return _Problem(model, model_new, inputs, sorted(kept - unseen), notes)


def check_files(
    reference: str | os.PathLike[str],
    kernel: str | os.PathLike[str] | None = None,
    *,
    full_size: bool = False,
    keep_sizes: Sequence[int] = (),
    seed: int = 0,
    **options: Any,
) -> Report:
    """Check the `ModelNew` of one file against the `Model` of another, or of the same.

    Args:
        full_size: Do not scale a large example down.
        keep_sizes: Sizes that neither scaling nor a derived case may change.
        options: For `check_function`.
    """
    require(is_integer(seed) and 0 <= seed < 2**63, f"seed must be an integer >= 0, got {seed!r}.")
    files = _File(reference, "reference"), _File(kernel or reference, "kernel")
    files[0].body = _without_kernel(files[0].body)
    try:
        import torch
    except ImportError as error:
        raise BackendUnavailableError(
            f"checking files needs torch; install placeops[torch].\n{reason_of(error)}"
        ) from error
    with contextlib.ExitStack() as undo:
        undo.callback(sys.path.__setitem__, slice(None), list(sys.path))
        if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
            os.environ["TRITON_INTERPRET"] = "1"
            undo.callback(os.environ.pop, "TRITON_INTERPRET", None)
        with _one_thread(torch):
            problem = _load(torch, *files, int(seed), set(keep_sizes), full_size)
        try:
            report = check_function(
                problem.model_new,
                reference=problem.model,
                examples=[problem.inputs],
                wrt=(),
                keep_sizes=problem.keep_sizes,
                seed=seed,
                **options,
            )
        except CheckInterrupted as interrupt:
            interrupt.report.unchecked += problem.notes
            raise
    report.unchecked += problem.notes
    return report
