"""What a reference costs at given sizes, found by running it on tensors that hold no data."""

import contextlib
import copy
import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from placeops.libraries.torch_modes import Counting, tensors_in

from .files import File, is_size
from .sizes import Resize, Sizes

MOST_TRIED = 2**22
"""The largest tensor that is allocated to try sizes on real values."""
_MOST_IN_SETUP = 2**12
"""And otherwise, since constructors often read small tensors, such as a schedule of rates."""
_MOST_ELEMENTS = 2**20
_MOST_WORK = 2**25
_MOST_CALLS = 2000
_LEAST_GROUP = 16


@dataclass
class Cost:
    """What a run of the reference made, up to its end or its error."""

    largest: int = 0
    oversized: int = 0
    """The elements of all tensors that are too large."""
    work: int = 0
    """In elements, as `Counting` has it."""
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

    def is_sound_after(self, old: "Cost", kept: set[int]) -> bool:
        """Whether smaller sizes broke nothing that worked before."""
        gets_as_far = self.has_run or (not old.has_run and self.calls >= old.calls)
        keeps_groups = self.group >= min(old.group, _LEAST_GROUP)
        return gets_as_far and keeps_groups and old.given & kept <= self.given

    def improves_on(self, old: "Cost") -> bool:
        if old.calls >= _MOST_CALLS and not old.has_run:  # only its start was counted
            return self.has_run or self.setup < old.setup
        return self.oversized < old.oversized or (old.is_slow and self.work < 0.95 * old.work)


class OffCuda(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """What is sent to CUDA stays on the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def kept(x: Any) -> Any:
            return "cpu" if isinstance(x, str | torch.device) and str(x).startswith("cuda") else x

        if func is torch.Tensor.cuda:
            return args[0]
        return func(*map(kept, args), **{name: kept(x) for name, x in (kwargs or {}).items()})


def moved(tree: Any, device: str) -> Any:
    if isinstance(tree, dict):
        return {key: moved(each, device) for key, each in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(moved(each, device) for each in tree)
    return tree.to(device) if torch.is_tensor(tree) else tree


def _on_meta(args: Any, kwargs: Any) -> Any:
    return moved([args, kwargs | ({"device": "meta"} if "device" in kwargs else {})], "meta")


class _Meter(Counting):
    """Adds up a cost. A tensor of over `most_real` elements gets no memory."""

    def __init__(self, most_real: int) -> None:
        super().__init__()
        self.cost, self.most_real, self.is_forward = Cost(), most_real, False

    def _is_real(self, op: Any, args: Any, kwargs: Any) -> bool:
        if not self.most_real or any(x.is_meta for x in tensors_in((args, kwargs))):
            return False
        with contextlib.suppress(Exception):  # its shape may depend on the values
            if not (op.is_view or op.overloadpacket.__name__.endswith("_")):
                args, kwargs = _on_meta(args, kwargs)
                return all(x.numel() <= self.most_real for x in tensors_in(op(*args, **kwargs)))
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cost, kwargs = self.cost, kwargs or {}
        if cost.calls >= _MOST_CALLS and not self.most_real:
            raise TimeoutError
        if not self._is_real(op, args, kwargs):
            args, kwargs = _on_meta(args, kwargs)
        made = super().__torch_dispatch__(op, types, args, kwargs)
        if getattr(op, "is_view", False):
            return made
        counts, name = [x.numel() for x in tensors_in(made)], op.__name__
        cost.work, cost.largest = self.elements, max([cost.largest, *counts])
        cost.oversized += sum(x for x in counts if x > _MOST_ELEMENTS)
        cost.calls += self.is_forward
        cost.has_dropout |= self.is_forward and name.startswith(("bernoulli", "native_dropout"))
        if name.startswith("native_group_norm."):
            channels, positions, groups = args[4:7]
            cost.group = min(cost.group, channels * positions // groups)
        return made


def measure(file: File, sizes: Sizes, on_values: bool) -> Cost:
    meter = _Meter(MOST_TRIED if on_values else _MOST_IN_SETUP)
    cost = meter.cost

    @contextlib.contextmanager
    def mode() -> Iterator[None]:
        with torch.no_grad(), OffCuda(), meter:
            yield

    with (
        contextlib.suppress(Exception, SystemExit),
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.manual_seed(0)
        names = file.run(Resize(sizes).apply(file.body), mode)
        cost.constants = {name: copy.deepcopy(x) for name, x in names.items() if is_size(x)}
        with mode():
            model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
        arrays = tensors_in([*inputs, *model.parameters()])
        cost.given = {size for x in arrays for size in x.shape}
        if not on_values:
            model, inputs, meter.most_real = model.to("meta"), moved(inputs, "meta"), 0
        meter.is_forward, cost.setup = True, cost.work
        with mode():
            model(*inputs)
        cost.has_run = True
    return cost
