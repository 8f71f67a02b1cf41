"""ExecuTorch's Arm backend as a command, with its defaults and per-channel weights.

Usage: peer.py MODEL.py TARGET OUTPUT.pte INTERMEDIATES
"""

import runpy
import sys
from pathlib import Path

import executorch.kernels.quantized  # noqa: F401
import torch
from executorch import exir
from executorch.backends.arm import ethosu, quantizer
from torchao.quantization.pt2e import quantize_pt2e as pt2e

model_file, target, output, intermediates = sys.argv[1:]
model = runpy.run_path(model_file)
settings = ethosu.EthosUCompileSpec(target).dump_intermediate_artifacts_to(intermediates)
annotator = quantizer.EthosUQuantizer(settings).set_global(
    quantizer.get_symmetric_quantization_config(is_per_channel=True)
)

with torch.no_grad():
    captured = torch.export.export(model["ModelUnderTest"], model["ModelInputs"]).module(check_guards=False)
    observing = pt2e.prepare_pt2e(captured, annotator)
    for inputs in model["CalibrationInputs"]:
        observing(*inputs)
    lowered = exir.to_edge_transform_and_lower(
        torch.export.export(pt2e.convert_pt2e(observing), model["ModelInputs"]),
        partitioner=[ethosu.EthosUPartitioner(settings)],
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    Path(output).write_bytes(
        lowered.to_executorch(exir.ExecutorchBackendConfig(extract_delegate_segments=False)).buffer
    )
