"""All the methods of a program on the host, over the state that they share."""

from collections.abc import Callable, Sequence

import torch

from armc.runtime.delegates import Runner
from armc.runtime.executor import Executor
from armc.schedule import SHARED_ARENA, Delegate, Schedule


def load_methods(methods: Sequence[Schedule], runner_of: Callable[[Delegate], Runner]) -> dict[str, Executor]:
    """By name, with the state at its initial value."""
    executors: dict[str, Executor] = {}
    shared: dict[int, torch.Tensor] = {}  # by size: only arenas that are planned alike are one
    for method in methods:
        size = method.arenas[SHARED_ARENA] if any(x.storage.arena == SHARED_ARENA for x in method.state) else 0
        executors[method.name] = executor = Executor(method, runner_of, shared.get(size))
        if size:
            shared[size] = executor.arenas[SHARED_ARENA]
    return executors
