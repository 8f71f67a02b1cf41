"""What a real project asks of the C: its own arena, a CPU that works while the NPU does, and a quiet compiler."""

import ctypes
import hashlib
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import armc
from tests.firmware.test_ethos_u import cnn, compiled_with_samples
from tests.firmware.toolchains import BOARD, MACHINES, Host, compiled, compiler, run, vendor, written
from tests.pipeline import test_flow
from tests.support import U55, executor_of

M4 = "cortex-m4"
NPU = 1
CASTS = {"gcc": ["-Wcast-qual", "-Wcast-align=strict"], "clang": ["-Wcast-qual", "-Wcast-align"]}


def under_qemu(folder, *sources):
    link = ["--specs=rdimon.specs", "-nostartfiles", f"-T{BOARD}/board.ld", "-Wl,--gc-sections", "-o", "image.elf"]
    run(*compiler(M4), "-I.", BOARD / "start.c", *sources, *link, "-lm", cwd=folder)
    qemu = ["qemu-system-arm", "-M", MACHINES[M4], "-nographic", "-nic", "none", "-semihosting", "-kernel", "image.elf"]
    done = subprocess.run(qemu, cwd=folder, input="", capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout
    return done.stdout


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)
        self.register_buffer("h", torch.zeros(1, 16))

    def forward(self, x):
        self.h.copy_(torch.tanh(self.mix(x + self.h)))
        return self.h * 2


_TWO_MODELS = """
#include <stdio.h>
#include <string.h>
#include "eye.h"
#include "ear.h"
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
static uint8_t shared[LARGER(EYE_ARENA_BYTES, EAR_ARENA_BYTES)] __attribute__((aligned(EYE_ARENA_ALIGNMENT)));

int main(void) {
    FILE *in = fopen("in.bin", "rb"), *out = fopen("out.bin", "wb");
    if (ear_forward() != EAR_ERROR_ARENA || ear_self_test() != EAR_ERROR_ARENA) return 20;
    if (!eye_use_arena(shared, EYE_ARENA_BYTES - 1) || !ear_use_arena(shared + 4, EAR_ARENA_BYTES)) return 21;
    if (eye_use_arena(shared, sizeof shared) || ear_use_arena(shared, sizeof shared)) return 22;
    if (eye_self_test() || ear_self_test()) return 23;
    for (int call = 0; call < 4; call++) {
        fread(ear_input_x(), 4, EAR_INPUT_X_COUNT, in);
        if (ear_forward()) return 24;
        fwrite(ear_output_0(), 4, EAR_OUTPUT_0_COUNT, out);
        fread(eye_input_input(), 4, EYE_INPUT_INPUT_COUNT, in);
        if (eye_forward()) return 25;
        fwrite(eye_output_0(), 4, EYE_OUTPUT_0_COUNT, out);
        memset(shared, 0xa5, sizeof shared);
    }
    return fclose(out);
}
"""


def test_two_models_share_one_arena_and_one_keeps_its_state(tmp_path):
    models = {"ear": compiled_with_samples(Smoother(), [(1, 16)], M4), "eye": cnn(M4)}
    objects = []
    for name, (program, _) in models.items():
        source = written(program, tmp_path / name, name)
        objects += [compiled(source, M4, f"-D{name.upper()}_SHARED_ARENA"), f"-I{name}"]
    (tmp_path / "main.c").write_text(_TWO_MODELS)
    runs = [(executor_of(program), samples) for program, samples in models.values()]
    calls = [(execute, samples[call]) for call in range(4) for execute, samples in runs]
    (tmp_path / "in.bin").write_bytes(b"".join(sample[0].numpy().tobytes() for _, sample in calls))
    under_qemu(tmp_path, "main.c", *objects)
    expected = b"".join(execute(sample)[0].numpy().tobytes() for execute, sample in calls)
    assert (tmp_path / "out.bin").read_bytes() == expected
    symbols = run("arm-none-eabi-nm", tmp_path / "image.elf")
    assert symbols.count(" b state\n") == 1 and "model_arena" not in symbols


def test_a_call_can_be_started_and_waited_for(tmp_path):
    program, samples = compiled_with_samples(Smoother(), [(1, 16)])
    host, execute = Host(written(program, tmp_path), program.data), executor_of(program)
    c = host.library
    ctypes.c_int.in_dll(c, "holds_interrupt").value = 1
    assert c.model_forward_wait() == NPU and not c.model_npu_is_busy()
    for polls_to_the_end, sample in zip((True, False, True), samples, strict=False):
        host.place("model_input_x", 64)[:] = sample[0].numpy().view(np.uint8)
        assert c.model_forward_start() == 0 and c.model_npu_is_busy()
        assert c.model_forward_start() == NPU and host.events[-1][0] == "run"
        c.interrupt()
        assert not (polls_to_the_end and c.model_npu_is_busy())
        assert c.model_forward_wait() == 0 and host.events[-1][0] == "invalidate"
        assert host.place("model_output_0", 64).tobytes() == execute(sample)[0].numpy().tobytes()
    host.is_broken = True
    assert c.model_forward_start() == 0
    c.interrupt()
    assert c.model_forward_wait() == NPU
    host.is_broken, ctypes.c_int.in_dll(c, "holds_interrupt").value = False, 0
    assert c.model_self_test() == 0  # the driver was released


@pytest.mark.parametrize(("kind", "samples"), [(test_flow.Wake, test_flow.pictures), (test_flow.Steps, test_flow.rows)])
def test_a_program_with_jumps_is_cut_at_a_job_that_always_runs_once(kind, samples, tmp_path):
    program = test_flow.built(kind, U55).program
    host, loaded = Host(written(program, tmp_path), program.data), armc.load(program)
    host.pointers = {"model_in_two_parts": host.pointers["model_forward"]}
    host.library.model_in_two_parts = lambda: host.library.model_forward_start() or host.library.model_forward_wait()
    for inputs in samples(5):
        np.testing.assert_equal(host(inputs), [x.numpy() for x in loaded.run("forward", *inputs)])


@pytest.mark.parametrize("toolchain", CASTS)
@pytest.mark.parametrize("target", [U55, "ethos-u65-256", "cortex-m55"])
def test_no_cast_drops_a_qualifier_or_an_alignment(target, toolchain, tmp_path):
    source = written(cnn(target)[0], tmp_path)
    includes = f"-I{tmp_path}", f"-I{vendor('ethos-u-core-driver')}/include"
    compiled(source, "cortex-m55", *CASTS[toolchain], toolchain=toolchain)
    for core in ("cortex-m55", "cortex-m0plus"):
        compiled(tmp_path / "example/main.c", core, *includes, *CASTS[toolchain], "-DNPU_BASE_ADDRESS=16")


def test_the_header_has_the_classes_and_the_hash_and_the_example_prints_the_estimate(tmp_path):
    torch.manual_seed(0)
    program = armc.compile(nn.Linear(8, 3), torch.randn(1, 8), M4, verify=False)
    program.report.main.outputs[0].classes = ['a "cat" */', "Möwe", "100%d"]
    source = written(program, tmp_path)
    digest = hashlib.sha256(program.data).hexdigest()
    assert all(f'SHA256 "{digest}"' in text for text in (source.with_suffix(".h").read_text(), program.header()))
    printed = under_qemu(tmp_path, "example/main.c", compiled(source, M4))
    largest = int(executor_of(program)([torch.zeros(1, 8)])[0].argmax())
    assert f"the largest value is at {largest}, for {program.report.main.outputs[0].classes[largest]}\n" in printed
    assert f"the estimate is {program.report.main.cpu_cycles} cycles" in printed
