"""The table of ops."""

import keyword
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .attrs import Attr
from .backends import load_plugins
from .cases import CASE_KINDS, Accuracy, Case
from .dtypes import FLOAT_DTYPES, as_dtype
from .errors import InvalidArgumentError, NotFoundError, brief, listed, require, unknown_name
from .grad_ops import derive_grad_op
from .inference import blame
from .schema import Gradient, Input, OpDef, Output
from .split import Split
from .state import lock

RESERVED_WORDS = ("place", "places", "outputs", "variant", "fallback", "stream", "into", "ctx")

_ops: dict[str, OpDef] = {}


def register_op(
    name: str,
    *,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    dtypes: Sequence[Any],
    infer_shape: Callable[..., Any],
    attrs: Sequence[Attr] = (),
    key: str | None = None,
    split: Callable[..., Split] | None = None,
    gradient: Gradient | None = None,
    cases: Sequence[Case] = (),
    fuzz: Callable[[Any], Mapping[str, Any]] | None = None,
    accuracy: Accuracy | None = None,
    aliases: Sequence[str] = (),
    returns_view: bool = False,
    doc: str = "",
) -> OpDef:
    """Define an op and, given a `gradient`, the op `<name>_grad`.

    `key` names the input whose dtype selects the kernel (by default the first), and `dtypes`
    lists what that may be. `infer_shape(*inputs, **attrs)` gets a TensorMeta or None per input,
    with dtypes and attributes already checked. It refuses bad shapes with `require`, and returns
    a shape, a TensorMeta or None per output. A shape takes the dtype that its Output declares,
    and so does the cotangent of that output. No output may share an input's memory, unless the op
    `returns_view`. `fuzz(rng)` gives the arguments of a random case; without it, the checker
    resizes the op's own cases. `split` takes the arguments of `infer_shape`, and returns a `Split`
    that says along which axes the op can run in pieces; without it, the op cannot.
    """
    for field, items, kind in [
        ("inputs", inputs, Input),
        ("outputs", outputs, Output),
        ("attrs", attrs, Attr),
        ("cases", cases, Case),
        ("aliases", aliases, str),
    ]:
        require(
            isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items),
            f"{name}: {field} must be a list of {kind.__name__}, got {brief(items)}.",
        )
    require(
        isinstance(gradient, Gradient | None) and isinstance(accuracy, Accuracy | None),
        f"{name}: gradient must be a Gradient, and accuracy an Accuracy.",
    )
    require(inputs and outputs, f"{name}: an op needs at least one input and one output.")
    op = OpDef(
        name=name,
        doc=doc,
        inputs=tuple(inputs),
        attrs=tuple(attrs),
        outputs=tuple(outputs),
        dtypes=dtype_names(name, dtypes),
        key=key or inputs[0].name,
        infer_shape=infer_shape,
        split=split,
        aliases=tuple(aliases),
        returns_view=returns_view,
        fuzz=fuzz,
        gradient=gradient,
        cases=tuple(cases),
        accuracy=accuracy or Accuracy(),
    )
    with blame(op), lock:
        family = [op] if gradient is None else [op, derive_grad_op(op, gradient)]
        for member in family:
            _check_schema(member)
        _ops.update({word: each for each in family for word in (each.name, *each.aliases)})
    return op


def dtype_names(op: str, dtypes: Sequence[Any]) -> tuple[str, ...]:
    require(
        isinstance(dtypes, list | tuple) and dtypes,
        f"{op}: dtypes must be a list such as ['float32'], got {brief(dtypes)}.",
    )
    # Resolving the name "bfloat16" would import ml_dtypes.
    names = (
        each if isinstance(each, str) and each in FLOAT_DTYPES else as_dtype(each).name
        for each in dtypes
    )
    return tuple(dict.fromkeys(names))


def _require_distinct(what: str, words: Iterable[str]) -> None:
    repeated = [word for word, count in Counter(words).items() if count > 1]
    require(not repeated, f"{what} must differ, but {listed(repeated)} is used twice.")


def _check_schema(op: OpDef) -> None:
    parameters: list[Input | Attr] = [*op.inputs, *op.attrs]
    names = [*(each.name for each in parameters), *op.output_names]
    for name in (op.name, *names):
        require(
            isinstance(name, str)
            and name.isidentifier()
            and not (name.startswith("_") or keyword.iskeyword(name)),
            f"{brief(name)} cannot be a name: use a Python identifier with no leading underscore.",
        )
    for word in (op.name, *op.aliases):
        require(word not in _ops, f"an op named {word!r} is already registered.")
    for word in (*op.keywords, *op.output_names):
        require(
            word not in RESERVED_WORDS,
            f"{word!r} is reserved for an option of run_op or its relatives.",
        )
    _require_distinct("names", names)
    _require_distinct("keywords", (w for each in parameters for w in (each.name, *each.aliases)))
    _require_distinct("case names", (case.name for case in op.cases))
    for attr in op.attrs:
        of = getattr(attr, "of", op.key)
        require(of in op.input_names, f"attribute {attr.name} refers to {of!r}, which is no input.")
    required = [slot.name for slot in op.inputs if not slot.optional]
    require(op.key in required, f"key {op.key!r} must be a required input: {listed(required)}.")
    require(callable(op.infer_shape), "infer_shape must be a function.")
    require(op.split is None or callable(op.split), "split must be a function that gives a Split.")
    for case in op.cases:
        if case.kind not in CASE_KINDS:  # not `require`: the suggestion is slow to make
            raise InvalidArgumentError(unknown_name("case kind", case.kind, CASE_KINDS))


def get_op(name: str) -> OpDef:
    """The definition of an op, by its name or an alias."""
    if isinstance(name, str):
        if name not in _ops:
            load_plugins()
        if name in _ops:
            return _ops[name]
    raise NotFoundError(unknown_name("op", name, list_ops()))


def list_ops() -> list[str]:
    """The names of all ops, sorted."""
    load_plugins()
    with lock:
        return sorted({op.name for op in _ops.values()})
