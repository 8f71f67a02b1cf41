"""Decompose: the exported ATen graph as armc's primitives. Whatever depends on constants alone is folded."""

import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from armc.core.dag import Graph, Origin, ordered
from armc.core.errors import ArmcError, Refusal, Untraceable, UsageError, did_you_mean, first_line
from armc.core.sources import frames_of, user_line
from armc.core.torch_private import TRACED_ROOT, HigherOrderOperator, OpOverload, pytree, schema
from armc.frontend import strides
from armc.frontend.control import Control, row_at_counter
from armc.frontend.export import Exported
from armc.frontend.paths import own_path
from armc.ir.graph import Input, Node, Traced, node_of
from armc.ir.module import Method, Module, Port, State
from armc.ops.tracing import Tracer, functional_form
from armc.ops.whole_recurrent import RecurrenceKeepingTracer
from armc.options import MAX_TENSOR_ELEMENTS, Options


@dataclass
class KeptOnCpu(Refusal):
    pattern: str

    def __post_init__(self) -> None:
        super().__init__(f"--cpu-layer {self.pattern} keeps it on the CPU, in float", "try --int16-layer in its place")


def decompose(exported: Exported, options: Options, *, quantized: bool, warn: Callable[[str], None]) -> Module:
    """A buffer that any method writes to is state in each method that uses it."""
    mutated = {
        own_path(spec.target)
        for program in exported.programs.values()
        for spec in program.graph_signature.output_specs
        if spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    }
    tracer = tracer_for(options, quantized=quantized)
    interpreter = _Interpreter(tracer, exported, options.cpu_layer, warn)
    methods = [_method(name, exported, interpreter, mutated, warn) for name in exported.programs]
    module = Module(methods)
    check_layer_flags(options, module, interpreter.origins)
    return module


def tracer_for(options: Options, *, quantized: bool) -> Tracer:
    kind = RecurrenceKeepingTracer if options.stream else Tracer
    return kind(options.resolved_target, quantized=quantized)


def check_layer_flags(options: Options, module: Module, origins: Sequence[Origin]) -> None:
    _check_patterns("--cpu-layer", options.cpu_layer, origins)
    looped = [Origin.of_input(name, is_state=True) for name in options.state]
    _check_patterns("--int16-layer", options.int16_layer, [*origins, *module.input_origins.values(), *looped])


def _method(
    method: str, exported: Exported, interpreter: "_Interpreter", mutated: Container[str], warn: Callable[[str], None]
) -> Method:
    program, leaves = exported.programs[method], iter(exported.model.examples[method].leaves)
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    inputs: dict[str, Node] = {}
    states: dict[str, Node] = {}
    with interpreter.tracer.tracing():
        arguments = []
        for spec in signature.input_specs:
            value = next(leaves) if spec.kind == InputKind.USER_INPUT else stored[spec.target or ""]
            if isinstance(value, Tensor):
                value = value.detach().float() if value.is_floating_point() else value.detach()
                if spec.kind == InputKind.USER_INPUT and not exported.model.has_real_examples:
                    value = torch.zeros_like(value)  # --state starts as the example, and this one was made up
                if spec.kind == InputKind.USER_INPUT or own_path(spec.target) in mutated:
                    name = own_path(spec.target) or spec.arg.name
                    node = (states if spec.target else inputs)[name] = Node(Input(name), (), value.contiguous().clone())
                    value = Traced(node)
            arguments.append(value)
        results = interpreter.run(program.graph_module, arguments)

    given = [(spec, result) for spec, result in zip(signature.output_specs, results, strict=True)]
    for spec, _ in given:
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            warn(f"the model changes its input {spec.target} in place, and the program does not hand that back")
    returned = [result for spec, result in given if spec.kind == OutputKind.USER_OUTPUT]
    named = zip(_output_names(program.call_spec.out_spec), returned, strict=True)
    outputs = {
        name: node_of(torch.as_tensor(result) if not isinstance(result, Tensor) else result)
        for name, result in named
        if isinstance(result, (Tensor, int, float))
    }
    updates = {
        own_path(spec.target): node_of(result)
        for spec, result in given
        if own_path(spec.target) in states and spec.kind != OutputKind.USER_INPUT_MUTATION
    }
    for name, node in (*outputs.items(), *updates.items()):
        if node.dtype.is_complex:
            raise ArmcError(f"{name} is complex, and a .pte has real tensors alone: use torch.view_as_real on it")
    if not outputs and not updates:
        raise ArmcError(f"{'the model' if method == 'forward' else method} returns no tensor, and changes no buffer")
    read = set(ordered([*outputs.values(), *updates.values()]))
    states = {name: node for name, node in states.items() if name in updates or node in read}
    results = [*outputs.values(), *(updates.get(name, node) for name, node in states.items())]
    graph = Graph([*inputs.values(), *states.values()], results)
    origins = sorted({origin for node in graph.nodes() for origin in node.origins}, key=lambda origin: origin.index)
    initial = [State(name, node.example) for name, node in states.items()]
    return Method(method, graph, list(map(Port, inputs)), list(map(Port, outputs)), initial, origins)


def _output_names(structure: pytree.TreeSpec) -> list[str]:
    """Keys and field names where the model gives them, and output_N otherwise."""
    count = structure.num_leaves
    try:
        paths = [path for path, _ in pytree.tree_flatten_with_path(pytree.tree_unflatten([0] * count, structure))[0]]
    except Exception:  # a container of the user's that cannot be built from zeros
        paths = []
    keys = [[getattr(key, "key", getattr(key, "name", getattr(key, "idx", ""))) for key in path] for path in paths]
    names = [
        "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else f"output_{n}"
        for n, path in enumerate(keys)
    ]
    return names if len(set(names)) == count else [f"output_{n}" for n in range(count)]


def _check_patterns(flag: str, patterns: Sequence[str], origins: Sequence[Origin]) -> None:
    for pattern in patterns:
        if not any(origin.matching([pattern]) for origin in origins):
            known = [
                *sorted({x.module for x in origins} - {""}),
                *sorted({name for x in origins for name in x.aliases}),
            ]
            hint = did_you_mean(pattern, known) or f" The model has: {', '.join(known[:8])}"
            raise UsageError(f"{flag} {pattern} matches no module, operator or line.{hint}")


class _Interpreter:
    def __init__(
        self, tracer: Tracer, exported: Exported, cpu_layers: Sequence[str], warn: Callable[[str], None]
    ) -> None:
        self.tracer, self.folder, self.cpu_layers = tracer, exported.model.folder, cpu_layers
        self.origins: list[Origin] = []
        self.modules = {path for path, _ in exported.module.named_modules(remove_duplicate=False)}
        self.placed: set[Node] = set()
        self.control = Control(self.run, self.placed, warn)

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        supply = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: values[each])
            if node.op == "placeholder":
                values[node] = next(supply)
            elif node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "output":
                return args[0]
            elif node.target is operator.getitem:
                values[node] = operator.getitem(*args)
            elif node.op == "call_function" and node.users:
                values[node] = self.call(node, args, kwargs, values)

    def call(self, node: fx.Node, args: Any, kwargs: Any, values: dict[fx.Node, Any]) -> Any:
        origin, func = self.origin(node), node.target
        assert callable(func)
        pattern = origin.matching(self.cpu_layers)
        self.tracer.refusal = KeptOnCpu(pattern) if pattern else None
        try:
            if _is_random(func, origin):
                raise Untraceable("it draws random numbers, so no result can be checked: pass them in as an input")
            if strides.reads_storage(node):
                args, kwargs = strides.on_storage(node, values), {}
            if isinstance(func, HigherOrderOperator):
                result = self.control.trace(origin, args)
            elif isinstance(func, OpOverload) and origin.operator.startswith("dequantize_per"):
                result = self.tracer.dispatch(func, args, kwargs)  # on constants too, to keep a weight's scales
            elif func is torch.ops.aten.detach_.default:
                result = args[0]
            elif func is torch.ops.aten.select.int and isinstance(args[2], Tensor):
                result = row_at_counter(*args)
            elif isinstance(func, OpOverload) and schema(func).is_mutable:
                plain = functional_form(func)
                result = plain(*args, **kwargs).to(args[0].dtype) if plain else func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
        except (Untraceable, RuntimeError, ValueError, IndexError, NotImplementedError) as error:
            place = "".join(f"{part}: " for part in (origin.source, origin.module) if part)
            raise ArmcError(f"{place}{origin.operator} cannot be compiled: {first_line(error)}") from error
        for made in ordered(
            (leaf.node for leaf in pytree.tree_leaves(result) if isinstance(leaf, Traced)), self.placed
        ):
            self.placed.add(made)
            made.origins = (origin,) if made.inputs else ()
            if made.size > MAX_TENSOR_ELEMENTS:
                raise ArmcError(
                    f"{origin} gives {made.size:,} elements; armc takes {MAX_TENSOR_ELEMENTS:,} at the most"
                )
        return result

    def origin(self, node: fx.Node) -> Origin:
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        module = own_path(TRACED_ROOT.sub("", paths[-1])) if paths else ""
        name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", "").strip("_")
        source = user_line(frames_of(node.meta.get("stack_trace") or ""), self.folder)
        aliases = tuple(each for each in (name, source) if each and each not in self.modules)
        self.origins.append(Origin(len(self.origins) + 1, name, module, source, aliases))
        return self.origins[-1]


def _is_random(func: Any, origin: Origin) -> bool:
    names = ("rand", "normal", "bernoulli", "uniform", "multinomial", "poisson", "exponential", "native_dropout")
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and origin.operator.startswith(names)
