"""A seeded share of the sweep in benchmarks/cortex_m/kernels.py, and the cases that chance would rarely find."""

import subprocess

import numpy as np
import pytest

from armc import codegen
from armc.codegen import layers, rescaling
from tests.codegen import random_layers, sweep
from tests.firmware.toolchains import compiler

FAMILIES = list(sweep.CORES)


def share(family, seeds):
    return [case for kind in random_layers.KINDS for case in sweep.random_cases(kind, family, seeds)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("toolchain", "level", "seeds"), [("gcc", "-O2", range(3)), ("clang", "-O0", range(3, 8))], ids=["gcc", "clang"]
)
def test_kernels_give_the_references_bytes_and_touch_no_others(family, toolchain, level, seeds, tmp_path):
    wrong, _ = sweep.run(share(family, seeds), tmp_path, sweep.CORES[family], level, toolchain=toolchain)
    assert [case.layer for case in wrong] == []


@pytest.mark.parametrize("family", FAMILIES)
def test_the_twins_do_so_on_the_host_with_nothing_undefined(family, tmp_path):
    flags = ["-O0", "-fsanitize=undefined", "-fno-sanitize-recover"]
    wrong, _ = sweep.run(share(family, range(8, 11)), tmp_path, None, *flags)
    assert [case.layer for case in wrong] == []


def test_the_sweep_notices_a_stray_byte(tmp_path):
    (case,) = sweep.random_cases(random_layers.look_up, "DSP", [0])
    case.arguments[1] += " + 1"
    assert sweep.run([case], tmp_path, None)[0] == [case]


def layer_of(family, source, channels, taps=1, groups=1, weight=None, seed=0):
    """With a stride of 1 and as much padding as keeps the size."""
    random, shape = np.random.default_rng(seed), (channels, taps, taps, source[3] // groups)
    weights = random.integers(-127, 128, shape) if weight is None else np.full(shape, weight)
    largest = 255 * np.abs(weights).sum((1, 2, 3))
    factors = np.maximum(np.rint(2**24 * (200 if weight else 2000) / largest), 1) / 2**24
    rescale = layers.Rescale(rescaling.quick_multipliers(factors, largest, family), 0, -128 if weight is None else 0)
    window = layers.Window((taps, taps), padding=(taps // 2, taps // 2))
    bias = np.zeros(channels, np.int32)
    return layers.Convolution(source, (*source[:3], channels), window, weights.astype(np.int8), bias, 0, rescale)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_products_hold_the_largest_weights_and_codes(family, tmp_path):
    """516 weights of 127 are the most whose sum fits the DSP tile's 24 bits."""
    extremes = [layer_of(family, (1, 2, 4, depth), 4, weight=w) for depth in (516, 520) for w in (127, -127, -128)]
    extremes += [layer_of(family, (1, 4, 4, 8), 8, 3, 8, weight=w) for w in (127, -128)]
    random = np.random.default_rng(0)
    cases = [
        sweep.case(random, layer, family, [np.full(layer.input_shape, code, np.int8).reshape(-1)])
        for layer in extremes
        for code in (-128, 127)
    ]
    assert sweep.run(cases, tmp_path, sweep.CORES[family], "-O1")[0] == []


@pytest.mark.parametrize(
    ("family", "most_per_product"),
    [("scalar", [2.9, 2.8, 6.5]), ("DSP", [0.95, 0.95, 2.3]), ("MVE", [0.17, 0.16, 0.95])],
)
def test_usual_layers_are_fast_and_their_estimates_hold(family, most_per_product, tmp_path):
    usual = [
        layer_of(family, (1, 12, 10, 64), 64),
        layer_of(family, (1, 12, 12, 32), 32, 3),
        layer_of(family, (1, 12, 12, 64), 64, 3, groups=64),
    ]
    cases = [sweep.case(np.random.default_rng(0), layer, family) for layer in usual]
    wrong, counts = sweep.run(cases, tmp_path, sweep.CORES[family])
    assert wrong == []
    for case, count, most in zip(cases, counts, most_per_product, strict=True):
        assert count <= most * np.prod(case.layer.output_shape[:3]) * case.layer.weights.size
        assert case.kernel.cost.instructions == pytest.approx(count, rel=0.03)


@pytest.mark.parametrize("family", FAMILIES)
def test_layers_of_one_shape_share_their_code_and_need_little_lead(family):
    first, second = (codegen.generate(layer_of(family, (1, 25, 5, 64), 64, 3, 64, seed=n), family) for n in (0, 1))
    assert first.routines == second.routines and first.arguments != second.arguments
    assert first.lead == 5 * 64
    assert codegen.generate(layer_of(family, (1, 25, 5, 64), 64), family).lead == 0


def test_a_multiplier_is_not_shortened_where_that_would_show():
    assert rescaling.quick_multipliers([2**-16 * 1.002], 2**24, "scalar") is None
    assert rescaling.quick_multipliers([2**-16 * 1.002], 2**24, "DSP") is not None
    assert rescaling.quick_multipliers([0.5], 255, "DSP") is None


@pytest.mark.parametrize(
    ("flags", "is_told"), [([], False), (["-mfloat-abi=soft"], True), (["-mfloat-abi=soft", "-DARMC_PORTABLE"], False)]
)
def test_the_compiler_says_when_a_cortex_m_gets_the_twins_by_accident(flags, is_told):
    text = "\n".join(routine.text for routine in codegen.generate(layers.Copy(40), "MVE").routines)
    preprocessed = subprocess.check_output([*compiler("cortex-m55"), *flags, "-E", "-"], input=text, text=True)
    assert ("no Helium in this build" in preprocessed) == is_told
    assert ("vldrb" in preprocessed) == (flags == [])


def test_an_average_is_exact_on_both_sides_of_the_largest_window_that_has_a_reciprocal(tmp_path):
    """The channels' sums lie on either side of each tie, up to the largest sum."""
    cases = []
    for taps in (360, 361, 362, 900):
        sums = np.add.outer(np.arange(-128, 127) * taps, [taps // 2 - 1, taps // 2, taps // 2 + 1]).reshape(-1)
        codes = (sums + np.arange(taps)[:, None]) // taps
        layer = layers.AveragePool((1, 1, taps, len(sums)), (1, 1, 1, len(sums)), layers.Window((1, taps)))
        cases.append(sweep.case(np.random.default_rng(0), layer, "scalar", [codes.astype(np.int8).reshape(-1)]))
    assert sweep.run(cases, tmp_path, None)[0] == []
