"""A missed budget trades no more than it must, and a failed gate names a next step that passes."""

import functools
import re

import pytest
import torch
from torch import nn

import armc
from tests.search.digits import compiled
from tests.support import U55


@functools.cache
def default():
    return compiled(strip=True, verify_samples=40).report


def next_step(report):
    (gate,) = report.failed_gates
    flag, value = re.search(r"Next: --([\w-]+) ?([\d.]*)", gate.message).groups()
    return {flag.replace("-", "_"): value or True}


def test_a_missed_budget_gives_the_most_accurate_build_that_fits():
    limit = int(0.8 * default().memory.flash_bytes)
    report = compiled(strip=True, max_flash=limit, verify_samples=40).report
    assert not report.failed_gates and not report.warnings
    assert report.traded and report.main.accuracy.snr_db > default().main.accuracy.snr_db - 5


def test_a_budget_that_no_sound_build_meets_names_one_that_passes():
    report = compiled(strip=True, max_flash=default().memory.flash_bytes // 4, min_snr=33, verify_samples=40).report
    assert report.main.accuracy.snr_db == default().main.accuracy.snr_db
    again = compiled(strip=True, min_snr=33, verify_samples=40, **next_step(report)).report
    assert not again.failed_gates and not again.warnings
    assert again.memory.flash_bytes < 0.7 * default().memory.flash_bytes


@pytest.mark.parametrize("limits", [{"min_snr": 90}, {"max_cycles": 10}, {"max_flash": 2500}])
def test_the_next_step_passes(limits):
    model, samples = nn.Linear(16, 8), torch.randn(12, 16)

    def report(**options):
        return armc.compile(model, samples[:1], U55, calibration=samples, **options).report

    assert not report(**limits | next_step(report(**limits))).failed_gates
