"""Checks a function as a kernel of a registered op, on a back end that lasts for that check."""

import contextlib
import inspect
import itertools
import mmap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from placeops.libraries import Library, LibraryBackend
from placeops.registry import (
    REQUIRED,
    Array,
    BackendUnavailableError,
    Context,
    InvalidArgumentError,
    OpDef,
    Place,
    TensorMeta,
    as_dtype,
    listed,
    reason_of,
    register_kernel,
    require,
    rounded,
)
from placeops.registry.internal import observe, temporary_backend

from ..reports.environment import describe_environment
from ..reports.report import Report
from ..runners.isolation import RunnerHandle
from ..runners.jobs import Scope
from ..runners.runner import Runner
from ..runners.sweep import Sweep
from ..samples import Sample
from ..trials.memory import unavailable_checks

_numbers = itertools.count()


class _Binding:
    """Which of an op's inputs and attributes a function takes, read from its signature."""

    def __init__(self, function: Callable[..., Any], op: OpDef) -> None:
        self.op = op
        self.attrs: dict[str, str] = {}
        """The attribute for each parameter that is named for one."""
        self.inputs: dict[str, int] = {}
        """The position of the op's input for each other parameter."""
        attr_names = [attr.name for attr in op.attrs]
        usage = f"Inputs: {listed(op.input_names)}. Attributes: {listed(attr_names)}."
        try:
            self.signature = inspect.signature(function)
        except ValueError:
            raise InvalidArgumentError(
                f"{op.name}: the function has no signature; wrap it in a lambda.\n{usage}"
            ) from None
        self.may_be_absent: set[int] = set()
        for name, parameter in self.signature.parameters.items():
            free = [k for k in range(len(op.inputs)) if k not in self.inputs.values()]
            known = getattr(op.keywords.get(name), "name", None)
            if parameter.kind is parameter.VAR_KEYWORD:
                self.attrs |= {each: each for each in attr_names if each not in self.attrs.values()}
            elif parameter.kind is parameter.VAR_POSITIONAL:
                self.inputs |= {f"*{position}": position for position in free}
                self.may_be_absent |= set(free)
            elif known in attr_names:
                self.attrs[name] = known
            elif known or (free and parameter.default in (parameter.empty, None)):
                self.inputs[name] = position = op.input_names.index(known) if known else free[0]
                self.may_be_absent |= {position} if parameter.default is None else set()
            else:
                require(
                    parameter.default is not parameter.empty,
                    f"{op.name}: nothing fits the function's parameter {name}.\n{usage}",
                )
        taken = {*self.attrs.values(), *(op.input_names[k] for k in self.inputs.values())}
        needed = [slot.name for slot in op.inputs if not slot.optional]
        needed += [attr.name for attr in op.attrs if attr.default is REQUIRED]
        lacking = [name for name in needed if name not in taken]
        require(not lacking, f"{op.name}: the function must take {listed(lacking)}.\n{usage}")
        self.unset = [attr for attr in op.attrs if attr.name not in taken]
        self.left_out = [name for name in (*op.input_names, *attr_names) if name not in taken]

    def supports(self, *inputs: Any, **attrs: Any) -> bool:
        """The function has no parameter for one of this call's inputs or attributes."""
        given = {position for position, meta in enumerate(inputs) if meta is not None}
        taken = set(self.inputs.values())
        firsts = (meta[0] if isinstance(meta, tuple) else meta for meta in inputs)
        metas = dict(zip(self.op.input_names, firsts, strict=True))
        return taken - self.may_be_absent <= given <= taken and all(
            attrs[attr.name] == _default(attr, metas) for attr in self.unset
        )

    def call(self, function: Callable[..., Any], inputs: Sequence[Any], attrs: Any) -> Any:
        values = {name: inputs[position] for name, position in self.inputs.items()}
        values |= {name: attrs[attr] for name, attr in self.attrs.items()}
        leading = []
        for name, parameter in self.signature.parameters.items():
            if parameter.kind < parameter.VAR_POSITIONAL:
                leading.append(values.pop(name, parameter.default))
        leading += [values.pop(name) for name in list(values) if name.startswith("*")]
        return function(*leading, **values)


def _default(attr: Any, metas: dict[str, TensorMeta | None]) -> Any:
    with contextlib.suppress(InvalidArgumentError):  # it may name an axis that this call lacks
        return attr.resolve(attr.default, metas)
    return REQUIRED


def _exact_outputs(op: OpDef, library: Library, inputs: Sequence[Any], attrs: Any) -> list[Array]:
    """The outputs from the op's reference, to fill in those that the function does not give."""
    on_host = [library.to_numpy(x) if library.is_array(x) else x for x in inputs]
    with observe(None):
        sample = Sample.of(op, *on_host, **attrs)
        pairs = zip(sample.exact().values(), sample.infer().values(), strict=True)
    return [meta and library.from_numpy(rounded(x, meta.dtype)) for x, meta in pairs]


def check_as_op(
    function: Callable[..., Any],
    op: OpDef,
    library: Library,
    dtypes: Sequence[Any],
    declarations: dict[str, Any],
    start: Callable[[Runner, Library, Report], RunnerHandle],
    progress: Callable[[list[Any]], Iterable[Any]],
    *,
    quick: bool,
    seed: int,
) -> Report:
    # Shared with a forked child, which is where the function runs.
    binding, is_lacking = _Binding(function, op), mmap.mmap(-1, len(op.outputs))

    def kernel(ctx: Context, /, *inputs: Any, **attrs: Any) -> Any:
        flat = (x for each in inputs for x in (each if isinstance(each, tuple) else [each]))
        is_wide = any(x is not None and as_dtype(x.dtype).itemsize >= 8 for x in flat)
        precision = library.with_64_bits() if is_wide else contextlib.nullcontext()
        with precision, library.with_any_shapes(), np.errstate(all="ignore"):
            result = binding.call(function, inputs, attrs)
        result = np.asarray(result) if isinstance(result, np.generic) else result
        if len(op.outputs) == 1:
            return result
        given = list(result) if isinstance(result, tuple | list) else [result]
        require(given, f"the function must return at least {op.output_names[0]}.")
        if any(ctx.outputs[len(given) :]):
            is_lacking[len(given) :] = bytes([True]) * (len(op.outputs) - len(given))
            return (*given, *_exact_outputs(op, library, inputs, attrs)[len(given) :])
        return (*given, *[None] * (len(op.outputs) - len(given)))

    backend = LibraryBackend(f"function{next(_numbers)}", library)
    try:
        backend.probe()
    except Exception as error:  # here, since a later error would name the temporary back end
        problem = f"arrays={str(library)!r} is not usable.\n{reason_of(error)}"
        raise BackendUnavailableError(problem) from error
    require(library.index < backend.device_count(), f"there is no device for {library}.")
    with temporary_backend(backend):
        register = register_kernel(
            op, device=backend.name, dtypes=dtypes, supports=binding.supports, **declarations
        )
        register(kernel)
        place = str(Place(backend.name, library.index))
        scope = Scope(place, [op.full_name], dtypes, sizes="quick" if quick else "real")
        # A grad op's rule, or a composite of no ops, is a variant of every device.
        work = [job for job in scope.jobs(seed=seed) if job.variant == declarations["name"]]
        report = Report(str(library), library.describe(), environment=describe_environment())
        report.unchecked, sweep = unavailable_checks(place), Sweep(report, scope)
        sweep.run(work, [start(Runner(place), library, report)], progress)
        sweep.note_coverage()
    for result in report.results:
        result.message = result.message.replace(backend.name, str(library))
    unchecked = [line.replace(backend.name, str(library)) for line in report.unchecked]
    if lacking := list(itertools.compress(op.output_names, is_lacking[:])):
        unchecked.append(f"{listed(sorted(lacking))}, which the function does not return")
    if binding.left_out and any(each.status == "unsupported" for each in report.results):
        unchecked.append(f"calls that set {listed(binding.left_out)}, which it does not take")
    return replace(report, unchecked=unchecked)
