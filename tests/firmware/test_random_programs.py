"""A seeded share of benchmarks/cortex_m/programs.py."""

import pytest

from tests.firmware import random_programs
from tests.firmware.toolchains import LEVELS, TOOLCHAINS, damage


@pytest.mark.parametrize(("core", "seeds"), [("cortex-m55", [0, 3]), ("cortex-m4", [2])])
def test_self_tests_pass_with_either_compiler_at_every_level(core, seeds, tmp_path):
    sources = [random_programs.write(seed, core, tmp_path) for seed in seeds]
    for toolchain in TOOLCHAINS:
        for level in LEVELS:
            assert random_programs.failures(sources, core, toolchain, level, tmp_path) == [], (toolchain, level)
    damage(sources[0], "")
    assert random_programs.failures(sources, core, "gcc", "-O0", tmp_path) == [sources[0].stem]


def test_a_softmaxs_power_of_two_is_dequantized_rightly_by_clang_with_helium(tmp_path):
    sources = [random_programs.write(seed, "cortex-m55", tmp_path) for seed in (39, 63)]
    assert random_programs.failures(sources, "cortex-m55", "clang", "-O2", tmp_path) == []
