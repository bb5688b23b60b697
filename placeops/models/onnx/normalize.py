"""Has the onnx package check a model, inline its functions and bring it to opset 11 or later."""

import contextlib
import graphlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import onnx
from onnx import checker, defs, inliner, version_converter

from placeops.registry import InvalidArgumentError, require

from ..graph import text

OLDEST_OPSET = 11
MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_NODES = 250_000
MAX_FUNCTION_DEPTH = 32
_HIDDEN = "placeops.hidden"
_STAMP = "placeops: opset "


def domain_of(proto: Any) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def kind_of(node: onnx.NodeProto) -> str:
    return f"{domain_of(node)}.{node.op_type}" if domain_of(node) else str(node.op_type)


def label_of(node: onnx.NodeProto) -> str:
    return f"node {text(node.name or next(iter(node.output), ''))} of kind {text(kind_of(node))}"


def opsets_of(proto: Any) -> dict[str, int]:
    return {domain_of(each): each.version for each in proto.opset_import}


def schema_of(node: onnx.NodeProto, opset: int) -> Any:
    try:
        return defs.get_schema(node.op_type, opset, domain_of(node))
    except (defs.SchemaError, TypeError):
        return None


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def sort_nodes(graph: Any) -> None:
    """Put each node after those that it reads. onnxruntime's tools leave them in any order."""
    made = {name: k for k, node in enumerate(graph.node) for name in node.output if name}
    reads = {}
    for k, node in enumerate(graph.node):
        names = [x for each in all_nodes([node]) for x in each.input]
        reads[k] = [made[name] for name in names if name in made]
        for each in subgraphs(node):
            sort_nodes(each)
    if any(max(sources, default=-1) >= k for k, sources in reads.items()):
        try:
            order = list(graphlib.TopologicalSorter(reads).static_order())
        except graphlib.CycleError as error:
            problem = f"{label_of(graph.node[error.args[1][0]])} depends on its own result."
            raise InvalidArgumentError(problem) from None
        nodes = [graph.node[k] for k in order]
        del graph.node[:]
        graph.node.extend(nodes)


def check_nodes(owner: Any, nodes: Iterable[onnx.NodeProto], ir_version: int) -> None:
    """ONNX's checker, node by node. On a whole model it would stop at an operator that it does not
    know, and refuse what runtimes take, such as an input with no rank."""
    context, opsets = checker.C.CheckerContext(), opsets_of(owner)
    context.ir_version, context.opset_imports = max(ir_version, 3), opsets
    for node in all_nodes(nodes):
        require(domain_of(node) in opsets, f"{label_of(node)} has no opset.")
        node.domain = domain_of(node)
        if not (schema := schema_of(node, opsets[node.domain])) or schema.deprecated:
            continue
        shell = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
        shell.input[:], shell.output[:] = node.input, node.output
        for each in node.attribute:  # without the graphs and tensors, which are read elsewhere
            is_large = each.HasField("g") or each.HasField("t")
            shell.attribute.append(_emptied(each) if is_large else each)
        try:
            checker.check_node(shell, context)
        except checker.ValidationError as error:
            raise InvalidArgumentError(
                f"{label_of(node)}: {text(str(error).splitlines()[0])[1:-1]}"
            ) from None


def _emptied(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    empty = {"g": onnx.GraphProto(name="g"), "t": onnx.TensorProto(data_type=1, dims=[0])}
    kept = {field: x for field, x in empty.items() if attribute.HasField(field)}
    return onnx.AttributeProto(name=attribute.name, type=attribute.type, **kept)


def require_small(model: onnx.ModelProto) -> None:
    """Measure what inlining would give, since that may double at every level."""
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}
    bodies = [model.graph.node, *(x.node for x in model.functions)]
    calls = (x for body in bodies for x in all_nodes(body) if _callee(x) in functions)
    passed = [x for each in calls for x in each.attribute]
    passed += [x for each in model.functions for x in each.attribute_proto]
    largest = max((x.ByteSize() for x in passed), default=0)
    most_nodes = max((len([*all_nodes(x.g.node)]) for x in passed), default=0)
    known: dict[Any, tuple[int, int]] = {}

    def measure(body: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        problem = f"its functions call themselves, or nest more than {MAX_FUNCTION_DEPTH} deep."
        require(depth <= MAX_FUNCTION_DEPTH, problem)
        nodes = size = 0
        for node in all_nodes(body):
            if (key := _callee(node)) in functions and key not in known:
                known[key] = measure(functions[key].node, depth + 1)
            references = sum(bool(x.ref_attr_name) for x in node.attribute)
            inner_nodes, inner_size = known.get(key, (0, 0))
            nodes += 1 + inner_nodes + references * most_nodes
            size += inner_size + (node.ByteSize() + references * largest if depth else 0)
        return nodes, size

    for each in passed:
        is_flat = not any(_callee(x) in functions for x in all_nodes(each.g.node))
        require(is_flat, "a graph that is passed to a function calls a function.")
    nodes, size = measure(model.graph.node, 0)
    require(nodes <= MAX_NODES, f"it has over {MAX_NODES:,} nodes, with its functions inlined.")
    require(size <= MAX_FILE_BYTES // 8, "its functions take over 256 MiB when they are inlined.")


def _callee(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def with_functions_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    require_small(model)
    for each in (model.graph, *model.functions):
        sort_nodes(each)
        check_nodes(model if each is model.graph else each, each.node, model.ir_version)
    _stamp_opsets(model)
    waiting = {(x.domain, x.name, x.overload): x for x in model.functions}
    while waiting:  # from the outside in, so that each call has its own attributes by then
        inner = {_callee(x) for each in waiting.values() for x in all_nodes(each.node)}
        outermost = {key: waiting.pop(key) for key in waiting.keys() - inner}
        require(outermost, "its functions call themselves.")
        for node in all_nodes(model.graph.node):
            if function := outermost.get(_callee(node)):
                _add_defaults(node, function.attribute_proto)
        del model.functions[:]
        model.functions.extend(outermost.values())
        model = inliner.inline_local_functions(model)
    return model


def _stamp_opsets(model: onnx.ModelProto) -> None:
    """Note each function's opset on its nodes, and give it the model's.

    The inliner would convert the function instead, which fails unless every type is known.
    """
    opsets = {k: x for each in (*model.functions, model) for k, x in opsets_of(each).items()}
    for node in all_nodes(model.graph.node):
        node.doc_string = ""
    for each in model.functions:
        own = opsets_of(each).get("", 0)
        for node in all_nodes(each.node):
            node.doc_string = "" if own == opsets.get("") else f"{_STAMP}{own}"
    for each in (*model.functions, model):
        del each.opset_import[:]
        each.opset_import.extend(map(onnx.helper.make_opsetid, opsets, opsets.values()))


def stamped_opset(node: onnx.NodeProto) -> int | None:
    """That of the function which it came from, if that is not the model's."""
    is_stamped = node.doc_string.startswith(_STAMP)
    return int(node.doc_string.removeprefix(_STAMP)) if is_stamped else None


def _add_defaults(node: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto]) -> None:
    """The inliner leaves out an attribute that the call does not give, even if it has a default."""
    given = {each.name for each in node.attribute}
    node.attribute.extend(x for x in defaults if x.type and x.name not in given)


def with_definitions_inlined(model: onnx.ModelProto, known: Container[str]) -> onnx.ModelProto:
    """Replace each operator that is not `known` by ONNX's definition of it, if there is one."""
    tried = set[tuple[str, str]]()
    while True:
        opsets, defined = opsets_of(model), set()
        for node in all_nodes(model.graph.node):
            if kind_of(node) in known or (node.domain, node.op_type) in tried:
                continue
            schema = schema_of(node, opsets.get(node.domain, 0))
            if schema and (schema.has_function or schema.has_context_dependent_function):
                _add_defaults(node, (x.default_value for x in schema.attributes.values()))
                defined.add((node.domain, node.op_type))
        if not defined:
            return model
        if not tried:
            _declare_initializers(model.graph)
        tried |= defined
        for each in sorted(defined):
            with contextlib.suppress(Exception):  # it then stays, and is refused by its name
                model = inliner.inline_selected_functions(model, [each], False, True)
        require_small(model)


def _declare_initializers(main: onnx.GraphProto) -> None:
    """A definition may depend on its inputs' types, and the inliner does not see a weight's."""
    for graph in (main, *(x for node in all_nodes(main.node) for x in subgraphs(node))):
        declared = {each.name for each in (*graph.input, *graph.value_info)}
        for each in (x for x in graph.initializer if x.name not in declared):
            info = onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims)
            graph.value_info.append(info)


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """Clip and Pad are hidden from the converter, which makes float32 inputs of their attributes
    whatever the dtype of x, and then fails. Their entries take the attributes."""
    model.opset_import.add(domain=_HIDDEN, version=1)
    for node in all_nodes(model.graph.node):
        node.domain = _HIDDEN if kind_of(node) in ("Clip", "Pad") else node.domain
    model = version_converter.convert_version(model, OLDEST_OPSET)
    for node in all_nodes(model.graph.node):
        node.domain = "" if node.domain == _HIDDEN else node.domain
    return model
