"""Writes small .tflite files, and runs them on LiteRT's reference kernels."""

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

SAME, VALID, RELU, RELU6, TANH = 0, 1, 1, 3, 4


class Graph:
    def __init__(self, model=None):
        self.model = model or schema.ModelT()
        if model is None:
            self.model.version, self.model.buffers = 3, [schema.BufferT()]
            self.model.operatorCodes, self.model.subgraphs = [], []
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.graph.outputs = [], [], [], []
        self.model.subgraphs.append(self.graph)

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, *, axis=0, name=None, **fields):
        tensor = schema.TensorT()
        tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.upper())
        tensor.name = name or f"t{len(self.graph.tensors)}"
        if scale is not None:
            given = tensor.quantization = schema.QuantizationParametersT()
            given.scale, given.quantizedDimension = np.atleast_1d(scale).tolist(), axis
            given.zeroPoint = [zero] * len(given.scale)
        vars(tensor).update(fields)
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *args, **kwargs):
        self.graph.inputs.append(self.tensor(*args, **kwargs))
        return self.graph.inputs[-1]

    def constant(self, values, dtype=None, *args, **kwargs):
        values = np.asarray(values)
        values = values.astype(dtype or ("int32" if values.dtype.kind == "i" else "float32"))
        self.model.buffers.append(schema.BufferT())
        self.model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)
        return self.tensor(values.shape, values.dtype.name, *args, buffer=len(self.model.buffers) - 1, **kwargs)

    def add(self, name, inputs, outputs, options="", **fields):
        """An operator. An input that is no tensor's number becomes a constant."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode, code.customCode = min(code.builtinCode, 127), name
        code.version = 2 if name == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(code)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        operator.inputs = [each if isinstance(each, int) else self.constant(each) for each in inputs]
        operator.outputs = outputs if isinstance(outputs, list) else [outputs]
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")()
            assert fields.keys() <= vars(operator.builtinOptions).keys()
            vars(operator.builtinOptions).update(fields)
        self.graph.operators.append(operator)
        return outputs

    def save(self, path, *outputs):
        self.graph.outputs = list(outputs)
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def litert(path):
    """A function from the inputs to the outputs, as tensors. It keeps the state."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF, num_threads=1)
    interpreter.allocate_tensors()

    def run(*inputs):
        for details, tensor in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], tensor.numpy())
        interpreter.invoke()
        return [torch.tensor(interpreter.get_tensor(each["index"])) for each in interpreter.get_output_details()]

    return run


def classifier(path, dtype="int8"):
    """Quantized: a strided convolution, a depthwise one, a sum, a pool and a linear layer."""
    rng, graph = np.random.default_rng(0), Graph()
    step, offset = (1 / 256, 0) if dtype == "int16" else (1, 128 if dtype == "uint8" else 0)

    def activation(shape, scale, zero, make=graph.tensor, **fields):
        return make(shape, dtype, scale * step, 0 if dtype == "int16" else zero + offset, **fields)

    def parameters(shape, x_scale, axis=0):
        count = shape[axis]
        scales = rng.uniform(0.002, 0.004, 1 if dtype == "uint8" or len(shape) == 2 else count).astype(np.float32)
        # Far from 127, so that scales which were chosen anew would show.
        codes = rng.integers(-60, 60, shape) + offset
        weight = graph.constant(codes, "uint8" if offset else "int8", scales, offset, axis=axis)
        bias = rng.integers(-500, 500, count) / step
        return [weight, graph.constant(bias, "int64" if dtype == "int16" else "int32", scales * x_scale * step)]

    x = activation((1, 16, 16, 3), 0.02, 5, graph.input, name="picture")
    window = {"padding": SAME, "strideW": 2, "strideH": 2, "fusedActivationFunction": RELU6}
    first = activation((1, 8, 8, 16), 0.0235, -128, name="stem/Relu6;stem/BiasAdd")
    graph.add("CONV_2D", [x, *parameters((16, 3, 3, 3), 0.02)], first, "Conv2D", **window)
    second, window = activation((1, 8, 8, 16), 0.011, 7), {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
    graph.add("DEPTHWISE_CONV_2D", [first, *parameters((1, 3, 3, 16), 0.0235, 3)], second, "DepthwiseConv2D", **window)
    total = graph.add("ADD", [first, second], activation((1, 8, 8, 16), 0.017, -128), "Add", fusedActivationFunction=1)
    window = {"padding": VALID, "strideW": 8, "strideH": 8, "filterWidth": 8, "filterHeight": 8}
    mean = graph.add("AVERAGE_POOL_2D", [total], activation((1, 1, 1, 16), 0.017, -128), "Pool2D", **window)
    scores = activation((1, 4), 0.004, -9, name="scores")
    graph.add("FULLY_CONNECTED", [mean, *parameters((4, 16), 0.017)], scores, "FullyConnected")
    return graph.save(path, scores, second)
