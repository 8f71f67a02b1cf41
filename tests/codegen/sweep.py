"""Runs many generated kernels in one image, under QEMU or on the host, and compares whole arenas with the reference.

Each kernel's buffers lie between guard bytes, and its output overlaps its input as far as its lead allows.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from armc import codegen
from armc.codegen import layers
from armc.codegen.routines import rounded_up
from tests.codegen import random_layers
from tests.firmware import toolchains

CORES = {"scalar": "cortex-m0plus", "DSP": "cortex-m4", "MVE": "cortex-m55"}
_GUARD_BYTES = 32
_NEED_ALIGNED_INPUTS = (layers.Convolution, layers.MaxPool, layers.AveragePool, layers.Copy)

_MAIN = """
#define SYSTICK ((volatile uint32_t *)0xe000e010u) /* control, reload, current */
int main(void)
{
    static int32_t arena[1 << 19];
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    for (unsigned at = 0; at < sizeof calls / sizeof *calls; at++) {
        uint32_t ticks = 0;
        if (fread(arena, 1, sizes[at], in) != sizes[at])
            return 1;
#ifdef __thumb__
        SYSTICK[1] = 0xffffff;
        SYSTICK[2] = 0;
        SYSTICK[0] = 5;
        calls[at]((int8_t *)arena);
        ticks = (0x1000000 - SYSTICK[2]) & 0xffffff;
#else
        calls[at]((int8_t *)arena);
#endif
        fwrite(&ticks, 4, 1, out);
        fwrite(arena, 1, sizes[at], out);
    }
    return fclose(out);
}
"""


@dataclass
class Case:
    layer: layers.Layer
    kernel: codegen.Kernel
    arguments: list[str]
    before: np.ndarray
    after: np.ndarray
    is_checked: np.ndarray  # all but the scratch


def case(random, layer, family, inputs=None):
    kernel, inputs = codegen.generate(layer, family), inputs or random_layers.inputs_for(random, layer)
    result, end = codegen.reference(layer, *inputs), 0

    def place(size, misalignment=0):
        nonlocal end
        start = rounded_up(end + _GUARD_BYTES, 4) + misalignment
        end = start + size
        return start

    def misalignment():
        return 0 if isinstance(layer, _NEED_ALIGNED_INPUTS) else int(random.integers(4))

    starts = [place(len(codes), misalignment()) for codes in inputs]
    out = place(len(result), misalignment())
    if kernel.lead is not None and random.random() < 0.7:
        largest = int(np.argmax([len(codes) for codes in inputs]))
        padding = -kernel.lead % 4
        out = place(max(len(result), kernel.lead + len(inputs[largest])), padding)
        starts[largest] = out + kernel.lead
    contents = list(zip(starts, inputs, strict=True))
    arguments = [f"arena + {start}" for start in (*starts, out)]
    scratch = place(kernel.scratch_bytes)
    if kernel.scratch_bytes:
        arguments.append(f"arena + {scratch}")
    for argument in kernel.arguments:
        if isinstance(argument, codegen.Constant):
            contents.append((place(len(argument.data)), np.frombuffer(argument.data, np.int8)))
            arguments.append(f"(const {argument.c_type} *)(void *)(arena + {contents[-1][0]})")
        else:
            arguments.append(f"{argument!r}f" if isinstance(argument, float) else str(argument))

    before = random.integers(-128, 128, place(0)).astype(np.int8)
    for start, values in contents:
        before[start : start + len(values)] = values
    after, is_checked = before.copy(), np.ones(len(before), bool)
    after[out : out + len(result)] = result
    is_checked[scratch : scratch + kernel.scratch_bytes] = False
    return Case(layer, kernel, arguments, before, after, is_checked)


def random_cases(kind, family, seeds):
    randoms = [np.random.default_rng(seed) for seed in seeds]
    return [case(random, kind(random, family), family) for random in randoms]


def _source(cases):
    routines = {routine.name: routine.text for each in cases for routine in each.kernel.routines}
    lines = ["#include <stdint.h>", "#include <stdio.h>", *routines.values()]
    for at, each in enumerate(cases):
        lines.append(f"static void call_{at}(int8_t *arena) {{ {each.kernel.name}({', '.join(each.arguments)}); }}")
    lines.append(f"static void (*const calls[])(int8_t *) = {{{', '.join(f'call_{at}' for at in range(len(cases)))}}};")
    lines.append(f"static const size_t sizes[] = {{{', '.join(str(len(each.before)) for each in cases)}}};")
    return "\n".join([*lines, _MAIN])


def run(cases, folder: Path, core, *flags, toolchain="gcc"):
    """The cases that went wrong, and the instructions that each case took. With no core, the twins run on the host."""
    source = folder / "sweep.c"
    source.write_text(_source(cases))
    (folder / "in.bin").write_bytes(b"".join(each.before.tobytes() for each in cases))
    built = toolchains.compiled(source, core, *flags, toolchain=toolchain)
    if core is None:
        toolchains.run("cc", built, *flags, "-o", folder / "sweep")
        toolchains.run(folder / "sweep", cwd=folder)
    else:
        status = toolchains.emulate(core, folder, built)
        assert status == 0, f"status {status}"

    wrong, instructions = [], []
    with (folder / "out.bin").open("rb") as results:
        for each in cases:
            ticks = int.from_bytes(results.read(4), "little")
            instructions.append(ticks * toolchains.INSTRUCTIONS_PER_TICK.get(core, 0))
            arena = np.frombuffer(results.read(len(each.after)), np.int8)
            if np.any((arena != each.after) & each.is_checked):
                wrong.append(each)
    return wrong, instructions
