"""Runs a .pte in the real ExecuTorch runtime, in a process whose Vulkan is lavapipe with Arm's emulation layer."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def vulkan_environment():
    prefix = Path(os.environ.get("ARMC_VULKAN") or Path(__file__).parents[2] / ".vulkan")
    drivers, layer = (
        sorted(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")),
        importlib.util.find_spec("emulation_layer"),
    )
    if not drivers or not layer:
        pytest.skip("software Vulkan is missing: run .ci/vulkan.sh")
    deploy = Path(next(iter(layer.submodule_search_locations)), "deploy")
    return {
        "LD_LIBRARY_PATH": f"{deploy}/lib:{prefix}/lib",
        "VK_LAYER_PATH": f"{deploy}/share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
        "VK_ICD_FILENAMES": str(drivers[0]),
    }


def run_in_runtime(jobs, folder, environment=None):
    """`jobs` maps names to a .pte's bytes and its calls: inputs, or a method and its inputs. Gives the outputs."""
    torch.save(jobs, folder / "jobs.pt")
    done = subprocess.run(
        [sys.executable, __file__, folder], env=os.environ | (environment or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return torch.load(folder / "results.pt", weights_only=False)


if __name__ == "__main__":
    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime, Verification

    results = {}
    for name, (data, calls) in torch.load(Path(sys.argv[1], "jobs.pt"), weights_only=False).items():
        print("running", name, file=sys.stderr, flush=True)
        program = Runtime.get().load_program(data, verification=Verification.InternalConsistency)
        calls = [call if call and isinstance(call[0], str) else ("forward", call) for call in calls]
        methods = {method: program.load_method(method) for method in dict(calls)}
        results[name] = [[x.clone() for x in methods[method].execute(list(inputs))] for method, inputs in calls]
        for constant in program.method_names - set(methods):
            results[name, constant] = torch.as_tensor(program.load_method(constant).execute([])[0]).clone()
    torch.save(results, Path(sys.argv[1], "results.pt"))
