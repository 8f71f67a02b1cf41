"""A method's statements, cut in two at a job of the NPU, so that firmware can do other work while that job runs."""

from dataclasses import dataclass

from armc.firmware.translation import Function
from armc.schedule import DelegateCall, Jump, Schedule

_CALL = "if (run_npu("


@dataclass(frozen=True)
class Halves:
    start: list[str]  # up to the start of the job
    finish: list[str]  # once it has ended


def halves_of(function: Function) -> Halves | None:
    """Cut at the longest job that each call runs exactly once. None if there is no such job."""
    method, lines = function.method, function.lines_by_step
    jobs = [at for at, step in enumerate(method.steps) if isinstance(step, DelegateCall)]
    cycles = {at: facts.npu_cycles or 0 for at, facts in zip(jobs, function.facts.delegates, strict=True)}
    cut = max((at for at in jobs if not _is_jumped_over(method, at)), key=cycles.__getitem__, default=None)
    if cut is None:
        return None
    job = lines[cut]
    call = next(at for at, line in enumerate(job) if _CALL in line)
    end = 1 + next(at for at in range(call, len(job)) if job[at].lstrip().startswith("return "))
    start = [line for step in lines[:cut] for line in step]
    start += [line.replace(_CALL, "if (start_npu(") for line in job[:end]]
    return Halves(start, job[end:] + [line for step in lines[cut + 1 :] for line in step])


def _is_jumped_over(method: Schedule, job: int) -> bool:
    """Forwards by a branch, or backwards by a loop."""
    jumps = ((at, step.destination) for at, step in enumerate(method.steps) if isinstance(step, Jump))
    return any((at < job) != (destination <= job) for at, destination in jumps)
