"""The table of ops."""

import functools
import keyword
import string
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from .attrs import Attr, AxesAttr, AxisAttr, DTypeAttr
from .backends import load_plugins
from .cases import CASE_KINDS, Accuracy, Case
from .composites import Composite, composites
from .dtypes import DTYPES, as_dtype
from .errors import InvalidArgumentError, NotFoundError, brief, listed, require, unknown_name
from .grad_ops import apply_rule, derive_grad_op, with_implied_fields
from .inference import name_in_errors
from .schema import NAMESPACE, Gradient, Input, OpDef, Output, Trait
from .split import Split
from .state import lock, plan_cache
from .variadic import with_lengths

RESERVED_WORDS = ("place", "places", "outputs", "variant", "fallback", "stream", "into", "ctx")

_ops: dict[str, OpDef] = {}
_is_sealed = False


def seal_builtins() -> None:
    """Ends `import placeops`. The ops and composites registered so far are the built-in ones."""
    global _is_sealed
    _is_sealed = True


def defining_builtins() -> bool:
    return not _is_sealed


def register_op(
    name: str,
    *,
    inputs: Sequence[Input],
    outputs: Sequence[Output],
    dtypes: Sequence[Any],
    infer_shape: Callable[..., Any],
    attrs: Sequence[Attr] = (),
    key: str | None = None,
    traits: Trait = Trait.NONE,
    split: Callable[..., Split] | None = None,
    gradient: Gradient | None = None,
    cases: Sequence[Case] = (),
    fuzz: Callable[[Any], Mapping[str, Any]] | None = None,
    accuracy: Accuracy | None = None,
    aliases: Sequence[str] = (),
    returns_view: bool = False,
    composite: Callable[..., Any] | None = None,
    widen: bool = True,
    stop_gradient: bool = False,
    also_needs: Callable[..., Sequence[str]] | None = None,
    doc: str = "",
) -> OpDef:
    """Define an op and, given a `gradient`, the op `<name>_grad`.

    `key` names the input whose dtype selects the kernel (by default the first), or a DTypeAttr that
    does, and `dtypes` lists what that may be. `infer_shape(*inputs, **attrs)` gets a TensorMeta or
    None per input, with dtypes and attributes already checked. It refuses bad shapes with
    `require`, and returns a shape, a TensorMeta or None per output. A shape takes the dtype that
    its Output declares, and so does the cotangent of that output. No output may share an input's
    memory, unless the op `returns_view`. `fuzz(rng)` gives the arguments of a random case; without
    it, the checker resizes the op's own cases. `split` takes the arguments of `infer_shape`, and
    returns a `Split` that says along which axes the op can run in pieces; without it, the op
    cannot. `traits` tells the passes what they may assume; see `Trait`.

    `composite(*inputs, **attrs)` computes the op from others, on Tensors; see `register_composite`
    for that and for `widen`. With `stop_gradient`, derivatives take the outputs for constants.
    `also_needs(**attrs)` names further dtypes in which a device must have this op, for it to take a
    call.

    Your op may take the name of a built-in one. Calls by that name then go to yours, and
    "placeops::<name>" is still the built-in one.
    """
    for field, items, kind in [
        ("inputs", inputs, Input),
        ("outputs", outputs, Output),
        ("attrs", attrs, Attr),
        ("cases", cases, Case),
        ("aliases", aliases, str),
    ]:
        # Not `require`, here and below: making each message would slow the import.
        if not (isinstance(items, list | tuple) and all(isinstance(x, kind) for x in items)):
            raise InvalidArgumentError(
                f"{name}: {field} must be a list of {kind.__name__}, got {brief(items)}."
            )
    require(
        isinstance(gradient, Gradient | None) and isinstance(accuracy, Accuracy | None),
        f"{name}: gradient must be a Gradient, and accuracy an Accuracy.",
    )
    require(isinstance(traits, Trait), f"{name}: traits must be Traits, joined with |.")
    require(outputs, f"{name}: an op needs at least one output.")
    require(inputs or key, f"{name}: an op with no input needs a DTypeAttr, named by key=.")
    require(composite is None or callable(composite), f"{name}: composite must be a function.")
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
        stop_gradient=stop_gradient,
        also_needs=also_needs,
        traits=traits,
        builtin=defining_builtins(),
    )
    with name_in_errors(op), lock:
        family = [op]
        if gradient is not None:
            op = replace(op, gradient=(gradient := with_implied_fields(op, gradient)))
            family = [op, derive_grad_op(op, gradient)]
        for member in family:
            _check_schema(member)
        _add_to_table(family)
        if composite is not None:
            _add_composite(op, lambda ctx, *inputs, **attrs: composite(*inputs, **attrs), widen)
        if gradient is not None and gradient.rule is not None:
            _add_composite(family[1], functools.partial(apply_rule, family[1]), gradient.widen)
        plan_cache.invalidate()
    return op


def _add_to_table(family: Sequence[OpDef]) -> None:
    for op in family:
        for word in (op.name, *op.aliases):
            # A built-in grad op goes with its forward op, whose name this one is taking.
            stale = _ops.get(f"{word}_grad")
            if stale and stale.builtin and stale.forward and stale.forward is _ops[word]:
                del _ops[f"{word}_grad"]
            _ops[word] = op
            if op.builtin:
                _ops[NAMESPACE + word] = op


def _add_composite(op: OpDef, function: Callable[..., Any], widen: bool) -> None:
    traced = Composite.traced(op, function, widen=widen, builtin=op.builtin)
    composites.update({(op.full_name, dtype): traced for dtype in op.dtypes})


def dtype_names(op: str, dtypes: Sequence[Any]) -> tuple[str, ...]:
    if not (isinstance(dtypes, list | tuple) and dtypes):
        raise InvalidArgumentError(
            f"{op}: dtypes must be a list such as ['float32'], got {brief(dtypes)}."
        )
    # Resolving a name of the table might import ml_dtypes.
    names = (
        each if isinstance(each, str) and each in DTYPES else as_dtype(each).name for each in dtypes
    )
    return tuple(dict.fromkeys(names))


def _require_distinct(what: str, words: Iterable[str]) -> None:
    repeated = [word for word, count in Counter(words).items() if count > 1]
    require(not repeated, f"{what} must differ, but {listed(repeated)} is used twice.")


def _check_schema(op: OpDef) -> None:
    parameters: list[Input | Attr] = [*op.inputs, *op.attrs]
    names = [*(each.name for each in parameters), *op.output_names]
    for name in (op.name, *names):
        is_identifier = isinstance(name, str) and name.isidentifier()
        if not is_identifier or name.startswith("_") or keyword.iskeyword(name):
            raise InvalidArgumentError(
                f"{brief(name)} cannot be a name: "
                "use a Python identifier with no leading underscore."
            )
    for word in (op.name, *op.aliases):
        require(not word.startswith(NAMESPACE), f"{NAMESPACE} is kept for the built-in ops.")
        is_free = word not in _ops or (_ops[word].builtin and not op.builtin)
        require(is_free, f"an op named {word!r} is already registered.")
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
        require(
            of in (*op.input_names, op.key),
            f"attribute {attr.name} refers to {of!r}, which is no input.",
        )
    required = [slot.name for slot in op.inputs if not slot.optional]
    required += [attr.name for attr in op.attrs if isinstance(attr, DTypeAttr)]
    require(
        op.key in required,
        f"key {op.key!r} must be a required input or a DTypeAttr: {listed(required)}.",
    )
    require(
        not op.traits & (Trait.REDUCTION | Trait.ALONG_AXES)
        or sum(isinstance(attr, AxisAttr | AxesAttr) for attr in op.attrs) == 1,
        "an op with the trait REDUCTION or ALONG_AXES needs one AxisAttr or AxesAttr.",
    )
    for slot in (*op.inputs, *op.outputs):
        taken = [name for name in names if name.rstrip(string.digits) == slot.name != name]
        require(not (slot.variadic and taken), f"{listed(taken)} names a tensor in {slot.name}.")
    require(callable(op.infer_shape), "infer_shape must be a function.")
    require(op.split is None or callable(op.split), "split must be a function that gives a Split.")
    for case in op.cases:
        if case.kind not in CASE_KINDS:  # not `require`: the suggestion is slow to make
            raise InvalidArgumentError(unknown_name("case kind", case.kind, CASE_KINDS))


def get_op(name: str | OpDef) -> OpDef:
    """The definition of an op, by its name or an alias."""
    if isinstance(name, OpDef):
        return name
    if isinstance(name, str):
        # A plug-in may have an op of this name, unless that is in the built-in ones' namespace.
        if name not in _ops or (_ops[name].builtin and not name.startswith(NAMESPACE)):
            load_plugins()
        if name in _ops:
            return _ops[name]
    raise NotFoundError(unknown_name("op", name, list_ops(), "`placeops ops` and list_ops()"))


def find_op(name: str, lengths: Mapping[str, int]) -> OpDef:
    """An op from a file or another process, given the lengths of its lists of tensors."""
    return with_lengths(get_op(name), lengths)


def grad_op_of(forward: OpDef) -> OpDef:
    """The op's own grad op, even if a user's op has taken its name."""
    return with_lengths(_ops[f"{forward.full_name}_grad"], forward.lengths)


def shortest_name(op: OpDef) -> str:
    """The shortest name by which `get_op` finds this op."""
    return op.name if _ops.get(op.name) is (op.generic or op) else op.full_name


def list_ops() -> list[str]:
    """The names of all ops, sorted."""
    load_plugins()
    with lock:
        return sorted(set(map(shortest_name, _ops.values())))
