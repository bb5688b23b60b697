"""The back end of `torch.compile`. AOTAutograd gives it a forward and a backward graph."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from placeops.models.aten.decompositions import decompositions
from placeops.models.aten.reader import Probe
from placeops.registry import NotFoundError, require
from placeops.registry.internal import watching

from .joint import prepare_gradients
from .options import Options, device_in
from .regions import Setting
from .splitting import Sides, assembled, save_before_mutation

_DROPOUT_POSITIONS = {scaled_dot_product_attention: 4, multi_head_attention_forward: 10}


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(model, backend="placeops", options={...})` calls this for each graph."""
    compiler = _Compiler(options or {}, mode)
    compile_graphs = aot_autograd(
        inference_compiler=functools.partial(_at_first_call, compiler.inference),
        fw_compiler=functools.partial(_at_first_call, compiler.forward),
        bw_compiler=functools.partial(_at_first_call, compiler.backward),
        partition_fn=compiler.partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    # On cpu torch writes attention with dropout as its formula. On CUDA it must be told to.
    has_cuda = any(getattr(x, "is_cuda", False) for x in example_inputs)
    is_plain = has_cuda and any(map(_may_drop_attention, module.graph.nodes))
    with sdpa_kernel(SDPBackend.MATH) if is_plain else contextlib.nullcontext():
        compiled: Callable[..., Any] = compile_graphs(module, example_inputs)
    return compiled


def _may_drop_attention(node: fx.Node) -> bool:
    if (position := _DROPOUT_POSITIONS.get(node.target)) is None:
        return False
    rate = node.args[position] if len(node.args) > position else node.kwargs.get("dropout_p")
    return bool(rate and node.kwargs.get("training", True))


def _at_first_call(make: Callable[[fx.GraphModule], Any], module: fx.GraphModule, _: Any) -> Any:
    """While it compiles, torch would wrap our error, or hide it and run the model itself."""
    made = functools.cache(functools.partial(make, module))
    return make_boxed_func(lambda *inputs: made()(*inputs))


class _Compiler:
    """Compiles the graphs that AOTAutograd makes of one of dynamo's."""

    def __init__(self, options: Mapping[str, Any], mode: str | None) -> None:
        self._given, self._probe = (options, mode), Probe()
        self._shown = 0
        """How many of the forward graph's results are the user's. It saves the others."""
        self._backward_graph, self._staying = fx.Graph(), set[str]()
        self._context: tuple[int, contextvars.Context] | None = None
        """The thread and the context of the latest forward pass, if it may have been observed."""

    @property
    def _options(self) -> Options:
        return Options.of(*self._given)

    def partition(self, joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        prepare_gradients(joint.graph, self._probe)
        forward, backward = min_cut_rematerialization_partition(joint, *args, **kwargs)
        self._shown, self._backward_graph = kwargs["num_fwd_outputs"], backward.graph
        return forward, backward

    def inference(self, module: fx.GraphModule) -> Any:
        prepare_gradients(module.graph, self._probe)  # it may have some, as from torch.func.grad
        return self._assembled(module, Sides(module.graph, self._probe), is_training=False)

    def forward(self, module: fx.GraphModule) -> Any:
        require(
            not torch._dynamo.config.compiled_autograd,
            "compiled autograd is not implemented.\n"
            "Turn it off. The backward pass is compiled anyway.",
        )
        save_before_mutation(module.graph, self._shown)
        later = Sides(self._backward_graph, self._probe)
        may_stay = later.read_only_by_us() if self._options.leaves_home(module.graph) else ()
        sides = Sides(module.graph, self._probe, self._shown, may_stay)
        self._staying = sides.staying
        sides.lacking |= later.lacking if sides.lacking else set()
        run = self._assembled(module, sides, is_training=True)

        def remembering(*inputs: Any) -> Any:
            here = threading.get_ident(), contextvars.copy_context()
            self._context = here if watching else None
            return run(*inputs)

        return remembering

    def backward(self, module: fx.GraphModule) -> Any:
        run = self._assembled(module, Sides(module.graph, self._probe), is_training=True)

        def observed(*inputs: Any) -> Any:
            """For CUDA tensors, autograd calls it on a thread that `record` does not reach."""
            if (found := self._context) is None or found[0] == threading.get_ident():
                return run(*inputs)
            return found[1].copy().run(run, *inputs)

        return observed

    def _assembled(self, module: fx.GraphModule, sides: Sides, *, is_training: bool) -> Any:
        if sides.lacking and not self._options.torch_may_run:
            raise NotFoundError(
                f"placeops lacks {', '.join(sorted(sides.lacking))}.\n"
                "With options={'fallback': 'torch'}, torch runs what is lacking."
            )
        device = device_in(module.graph)
        setting = Setting(self._options, self._probe, device, is_training, self._staying)
        return assembled(module, sides, setting)
