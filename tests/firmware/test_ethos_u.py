"""The C for an Ethos-U, on the host: Arm's own driver hands each job to armc's interpreter."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import armc
from tests.firmware.toolchains import Host, compiled, compiler, damage, run, sections, vendor, written
from tests.support import U55, Function, executor_of

NPU, INDEX, CONSTANTS = 1, 3, 4


def compiled_with_samples(module, shapes, target=U55, **options):
    torch.manual_seed(1)
    samples = [tuple(map(torch.randn, shapes)) for _ in range(8)]
    return armc.compile(module, samples[0], target, calibration=samples, verify_samples=3, **options), samples


@functools.cache
def cnn(target=U55, **options):
    torch.manual_seed(1)
    module = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 6, 3, 1, 1))
    return compiled_with_samples(module, [(1, 3, 20, 20)], target, **options)


def assert_as_armc_runs_it(host, program, samples):
    run = executor_of(program)
    for sample in samples:
        np.testing.assert_equal(host(sample), [x.numpy() for x in run(sample)])


def test_a_call_keeps_the_drivers_contract(tmp_path):
    program, samples = cnn()
    host = Host(written(program, tmp_path), program.data)
    assert_as_armc_runs_it(host, program, samples[:1])
    clean, (_, weights, scratch, fast), invalidate = host.events
    assert (clean, invalidate, fast) == (("clean", *scratch), ("invalidate", *scratch), (scratch[0], 0))
    assert weights[0] % 16 == scratch[0] % 32 == scratch[1] % 32 == 0
    assert 0 <= scratch[1] - program.report.main.delegates[0].scratch_bytes < 32
    host.is_broken = True
    assert host.status(samples[0]) == host.library.model_self_test() == NPU
    host.is_broken = False  # the driver was released, or it would wait for ever now
    assert host.library.model_self_test() == 0


def test_floats_are_converted_in_place_and_integers_live_in_the_scratch(tmp_path):
    floats, integers = cnn()[0], cnn(int_io=True, nhwc_io=True)[0]
    assert floats.report.firmware.sram_bytes <= max(4 * 1200, floats.report.main.delegates[0].scratch_bytes) + 32
    source = written(integers, tmp_path)
    sizes = sections(compiled(source, "cortex-m55", "-Os"))
    ram = sum(size for name, size in sizes.items() if name.startswith((".bss", ".data")) and "apart" not in name)
    assert ram == integers.report.firmware.sram_bytes < integers.report.main.delegates[0].scratch_bytes + 32
    assert 0 <= integers.report.firmware.flash_bytes - sizes[".text"] - sizes[".rodata.model_constants"] < 512
    assert "memcpy" not in source.read_text() and "memmove" not in source.read_text()
    assert_as_armc_runs_it(Host(source, integers.data), integers, [[torch.randint(-128, 128, (1, 20, 20, 3)).char()]])


@pytest.mark.parametrize("array", ["weights", "commands"])
def test_the_self_test_notices_one_wrong_bit(array, tmp_path):
    source = written(cnn()[0], tmp_path)
    damage(source, array)
    assert Host(source, cnn()[0].data).library.model_self_test() == CONSTANTS


def test_the_linker_drops_a_self_test_that_is_not_called_and_two_models_share_an_image(tmp_path):
    objects = [compiled(written(cnn()[0], tmp_path / name, name), "cortex-m4") for name in ("first", "second")]
    (main := tmp_path / "main.c").write_text(
        '#include "first/first.h"\n#include "second/second.h"\n'
        "void ethosu_reserve_driver(void) {} void ethosu_invoke_v3(void) {} void ethosu_release_driver(void) {}\n"
        "int main(void) { return first_forward() + second_self_test(); }\n"
    )
    image = tmp_path / "image.elf"
    run(*compiler("cortex-m4"), main, *objects, "-nostartfiles", "-Wl,--gc-sections,-emain", "-o", image)
    symbols = run("arm-none-eabi-nm", image)
    assert "second_self_test" in symbols and "first_self_test" not in symbols and "malloc" not in symbols
    assert symbols.count(" vector_0") == 1


def test_the_example_does_not_build_until_something_initialises_the_npu(tmp_path):
    written(cnn()[0], tmp_path)
    example, includes = tmp_path / "example/main.c", (f"-I{tmp_path}", f"-I{vendor('ethos-u-core-driver')}/include")
    compiled(example, "cortex-m55", *includes, "-DNPU_BASE_ADDRESS=16")
    with pytest.raises(AssertionError, match="With no ethosu_init"):
        compiled(example, "cortex-m55", *includes)


def test_fast_scratch_is_its_own_or_the_drivers(tmp_path):
    program, samples = cnn("ethos-u65-256")
    source, needed = written(program, tmp_path), program.report.main.delegates[0].fast_scratch_bytes
    assert 0 <= program.report.firmware.sram_bytes - needed < 32 and program.report.firmware.dram_bytes > 0
    own = Host(source, program.data)
    assert_as_armc_runs_it(own, program, samples[:1])
    address, size = own.events[2][3]
    assert address and size >= needed > 0 and own.events[0] == ("clean", address, size)
    lent = Host(source, program.data, "-DMODEL_FAST_SCRATCH=0", fast_memory=(4096, size))
    assert lent.library.model_self_test() == 0 and lent.events[1][3] == (4096, size)
    assert ".bss.NoInit.ethos_u_cache" not in sections(source.with_suffix(".o"))


@pytest.mark.parametrize(
    ("target", "mode", "arena", "ports"),
    [
        (U55, None, "sram", (3, 3, 0)),
        ("ethos-u65-256", "Shared_Sram", "sram", (3, 3, 0)),
        ("ethos-u65-256", None, "dram", (3, 3, 3)),
        ("ethos-u85-256", None, "sram", (1, 1, 0)),
    ],
)
def test_the_arena_and_the_drivers_ports_follow_the_memory_mode(target, mode, arena, ports, tmp_path):
    program = cnn(target, **({"memory_mode": mode} if mode else {}))[0]
    assert f".bss.NoInit.activation_buf_{arena}" in sections(compiled(written(program, tmp_path), "cortex-m55"))
    settings = "NPU_QCONFIG={} NPU_REGIONCFG_0={} NPU_REGIONCFG_1={} NPU_REGIONCFG_2=0".format(*ports)
    assert settings in (tmp_path / "README.md").read_text()


class Streaming(nn.Module):
    """Its state outlives the NPU's calls, and so does `first`, which the last delegate reads."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(16, 16), nn.Linear(16, 16)
        self.between = Function(lambda x: x.flip(1))
        self.register_buffer("h", torch.linspace(-1, 1, 16)[None])

    def forward(self, x, y):
        first = self.before(x + self.h).tanh()
        self.h.copy_(self.after(self.between(first)) * y + first / 2)
        return self.h * 2, first, x


@pytest.mark.parametrize("options", [{}, {"int16": True, "cpu": "none"}, {"fold_quantize": False}], ids=str)
def test_state_and_tensors_outlive_the_npus_calls(options, tmp_path):
    program, samples = compiled_with_samples(Streaming(), [(1, 16)] * 2, cpu_layer="between", **options)
    assert len(program.report.main.delegates) == 2
    host = Host(written(program, tmp_path), program.data)
    for start_again in (lambda: None, host.library.model_reset, host.library.model_self_test):
        start_again()
        assert_as_armc_runs_it(host, program, samples[:3])


def test_an_index_out_of_range_is_an_error(tmp_path):
    module = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 4))
    program = armc.compile(module, torch.tensor([[1, 9, 0]]), U55, cpu_layer="0")
    host = Host(written(program, tmp_path), program.data)
    assert_as_armc_runs_it(host, program, [[torch.tensor([[9, 3, 3]])]])
    assert [host.status([np.array([0, index, 0])]) for index in (10, -1, 2**32 + 1)] == [INDEX] * 3
