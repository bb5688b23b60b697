"""Finds which of torch's layers a model's own module computes, by trying a copy of it."""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from placeops.registry import InvalidArgumentError, listed, reason_of, require

from .call import is_half_tensor

_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon")
_MODULE_NAMES = frozenset(dir(nn.Module()))
_REPLACEABLE = {"forward", "extra_repr", "__init__", "__repr__"}
_IMMUTABLE = (type(None), bool, int, float, str, torch.dtype)


class Form(NamedTuple):
    """One of torch's classes, and what a module needs to be one."""

    kind: Any
    attributes: Mapping[str, Any]
    epsilon_name: str | None = None
    fixed: frozenset[str] = frozenset()
    """The attributes that its own forward reads, and whose change the layer would not follow."""

    def give_to(self, module: nn.Module, kind: type[nn.Module]) -> None:
        module.__class__ = kind
        for name, value in self.attributes.items():
            setattr(module, name, value)


class _Trial(NamedTuple):
    """The magnitudes of one call's input, parameters and cotangent, and how it is made."""

    spread: float = 1
    gain: float = 1
    cotangent: float | None = 1
    """None runs it without autograd."""
    epsilon: float | None = None
    others: tuple[int, ...] = (3,)
    is_training: bool = True
    dtype: torch.dtype = torch.float32
    has_nan: bool = False


_TRIALS = (
    _Trial(),
    _Trial(others=(), is_training=False),
    _Trial(others=(2, 3), is_training=False, cotangent=None),
    _Trial(others=(2, 2, 2), cotangent=1e10),
    _Trial(has_nan=True, cotangent=None),
    _Trial(dtype=torch.float16, cotangent=None),
    _Trial(dtype=torch.bfloat16, cotangent=None),
)
# From where only epsilon counts to where squares would overflow, and a clip shows at any level.
_NORM_TRIALS = (
    *(_Trial(spread) for spread in (1e-9, 1e-6, 1e-4, 1e-3, 1e-2, 30, 1e4, 1e9)),
    _Trial(1e16, cotangent=None),
    _Trial(gain=1e-6),
    _Trial(gain=1e25),
    _Trial(epsilon=0.5),
    _Trial(1e-5, epsilon=1e-12),
)


def form_of(module: nn.Module, path: str) -> Form:
    try:
        _require_only_a_forward(module)
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
        ):
            return _matching_form(copy.deepcopy(module).to_empty(device="cpu").float())
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"swap: {path or 'the model'} ({type(module).__name__}) cannot become a GroupNorm, "
            f"LayerNorm, RMSNorm, GELU or SiLU; {error}"
        ) from None


def _require_only_a_forward(module: nn.Module) -> None:
    """Refuses what a new class would drop, and no trial of `forward` would show."""
    require("forward" not in vars(module), "it has a forward of its own, apart from its class's.")
    require(next(module.buffers(), None) is None, "it has buffers.")
    classes = [x for x in type(module).__mro__[:-1] if not x.__module__.startswith("torch.nn.")]
    methods = {name for each in classes for name, x in vars(each).items() if inspect.isfunction(x)}
    overridden = sorted(methods & _MODULE_NAMES - _REPLACEABLE)
    require(not overridden, f"it overrides {listed(overridden)}.")


def _matching_form(module: nn.Module) -> Form:
    why = "it computes none of them"
    for form in _candidates(module):
        torch.default_generator.manual_seed(0)
        own, layer, read = copy.deepcopy(module), copy.deepcopy(module), set[str]()
        form.give_to(layer, form.kind)
        trials = _TRIALS + (_NORM_TRIALS if form.epsilon_name else ())
        try:
            failed = next((x for x in trials if not _agree(own, layer, form, x, read)), None)
        except Exception as error:  # whatever a foreign forward raises
            why = f"a trial failed: {reason_of(error)}"
            continue
        if failed is None:
            return form._replace(fixed=_fixed_attributes(module, form, read))
        if failed is not trials[0]:
            why = f"it differs from a {form.kind.__name__} for some inputs or settings"
        elif _agree(own, layer, form, _Trial(cotangent=None), read):
            why = f"it has the result of a {form.kind.__name__}, but another gradient"
    raise InvalidArgumentError(
        f"{why}.\nA norm needs a parameter `weight`, and its epsilon as "
        f"{' or '.join(_EPSILON_NAMES)}."
    )


def _candidates(module: Any) -> Iterator[Form]:
    parameters = dict(module.named_parameters())
    if not parameters:
        yield Form(nn.SiLU, {"inplace": False})
        yield from (Form(nn.GELU, {"approximate": each}) for each in ("none", "tanh"))
    if "weight" not in parameters or not parameters.keys() <= {"weight", "bias"}:
        return
    shape = tuple(module.weight.shape)
    for name in (x for x in _EPSILON_NAMES if getattr(module, x, None) is not None):
        common: dict[str, Any] = {"eps": float(getattr(module, name))}
        common |= {} if "bias" in parameters else {"bias": None}
        row = common | {"normalized_shape": shape, "elementwise_affine": True}
        yield from (Form(kind, row, name) for kind in (nn.LayerNorm, nn.RMSNorm))
        if hasattr(module, "num_groups"):
            yield Form(nn.GroupNorm, common | {"num_channels": shape[0], "affine": True}, name)


def _fixed_attributes(module: nn.Module, form: Form, read: set[str]) -> frozenset[str]:
    """Those in `read` that no trial varied. One that could change unseen is refused."""
    varied = {form.epsilon_name, *dict(module.named_parameters())}
    fixed = {name for name in read - _MODULE_NAMES - varied if not name.startswith("__")}
    for name in sorted(fixed):
        value = getattr(module, name, None)
        items = value if isinstance(value, tuple | list) else [value]
        require(
            all(isinstance(x, _IMMUTABLE) or _is_function(x) for x in items),
            f"its forward reads {name}, a {type(value).__name__}, whose changes would be lost.",
        )
    return frozenset(fixed)


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _agree(own: nn.Module, layer: Any, form: Form, trial: _Trial, read: set[str]) -> bool:
    """Are its result and gradients those of torch's layer? Adds what it reads to `read`."""
    own.train(trial.is_training)
    if form.epsilon_name:
        layer.eps = trial.epsilon or form.attributes["eps"]
        setattr(own, form.epsilon_name, layer.eps)
    for mine, theirs in zip(own.parameters(), layer.parameters(), strict=True):
        mine.data = (torch.randn(mine.shape, dtype=torch.float32) * trial.gain).to(trial.dtype)
        theirs.data = mine.data.double()
    x = _input(layer, form, trial)
    is_narrow = is_half_tensor(x)
    cotangent = torch.randn(x.shape, dtype=torch.float32) * (trial.cotangent or 0)
    expected = _results(layer, x.double(), trial.cotangent and cotangent.double())
    try:
        with _watching(own, read):
            found = _results(own, x, trial.cotangent and cotangent)
    except RuntimeError:
        if is_narrow:  # it does not take that dtype, so it has no behaviour there to lose
            return True
        raise
    if found[0].shape != x.shape or found[0].dtype != x.dtype:
        return False
    # The size of the terms in the result, in the input's gradient and in each parameter's.
    slope = trial.cotangent or 0
    if form.epsilon_name:
        normalized = trial.spread / math.sqrt(trial.spread**2 + layer.eps)
        y = trial.gain * (normalized if layer.bias is None else 1)
        sizes = [y, slope * trial.gain * normalized / trial.spread, slope * normalized, slope]
    else:
        sizes = [x.double().abs().clamp(1e-4 if is_narrow else 0, 1), slope]
    limits = [0.1 if is_narrow else 1e-5, 1e-4, 1e-4, 1e-4]
    for mine, theirs, size, limit in zip(found, expected, sizes, limits, strict=False):
        is_close = (mine - theirs).abs() <= limit * (theirs.abs() + size)
        # Its own formula may overflow, as x³ does in a GELU. Ours then only comes closer.
        overflows = ~mine.isfinite() & (x.abs() > 1e4) if mine.shape == x.shape else False
        if not (is_close | (mine.isnan() & theirs.isnan()) | overflows).all():
            return False
    return True


def _input(layer: Any, form: Form, trial: _Trial) -> torch.Tensor:
    if form.epsilon_name:
        row, others = layer.weight.shape, trial.others
        shape = (2, *row, *others, 2) if form.kind is nn.GroupNorm else (2, *others, *row)
        x = torch.rand(shape, dtype=torch.float32) + 0.5
        x.view(-1)[::2] -= 1.7  # so that no row is nearly constant
        x *= trial.spread
    else:
        top = math.log10(torch.finfo(trial.dtype).max / 4)
        sizes = torch.cat([torch.logspace(-30, top, 512), torch.linspace(0, 12, 1024)]).float()
        x = torch.stack([sizes, -sizes]).view(2, *trial.others, -1)
    if trial.has_nan:
        x.view(-1)[0] = math.nan
    return x.to(trial.dtype)


def _results(module: nn.Module, x: torch.Tensor, cotangent: Any) -> list[torch.Tensor]:
    """The result; with a cotangent, also the gradients in x, the weight and the bias."""
    if cotangent is None:
        with torch.no_grad():
            return [module.forward(x.clone())]
    parameters = dict(module.requires_grad_().named_parameters())
    wrt = [
        x.clone().requires_grad_(),
        *(parameters[k] for k in ("weight", "bias") if k in parameters),
    ]
    with torch.enable_grad():
        y = module.forward(wrt[0])
    return [y, *torch.autograd.grad(y, wrt, cotangent, materialize_grads=True)]


@contextlib.contextmanager
def _watching(module: nn.Module, read: set[str]) -> Iterator[None]:
    """A block that notes each of the module's attributes that is read, and lets none be set."""
    kind: Any = type(module)

    def get(self: nn.Module, name: str) -> Any:
        read.add(name)
        return kind.__getattribute__(self, name)

    def refuse(self: nn.Module, name: str, value: Any) -> None:
        raise InvalidArgumentError(f"its forward sets {name}")

    module.__class__ = type(
        kind.__name__, (kind,), {"__getattribute__": get, "__setattr__": refuse}
    )
    try:
        yield
    finally:
        object.__setattr__(module, "__class__", kind)
