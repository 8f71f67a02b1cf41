"""Vela, its weight decoder and the TOSA reference model, in helper processes.

They are native code that prints to the process's streams and may abort. In a helper they cannot take armc down
or litter its output, Ctrl-C stops them at once, and two can work at the same time.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
HELPERS = min(os.cpu_count() or 1, 4)

_lock = threading.Lock()
_started: list[subprocess.Popen[bytes]] = []
_idle: list[subprocess.Popen[bytes]] = []
_holders = 0


class NativeError(Exception):
    """The native code rejected its input."""


class NativeCrash(NativeError):
    """The native code died."""


def _start() -> subprocess.Popen[bytes]:
    # With no PATH, the reference model cannot attach gdb to itself when it meets an invalid graph.
    environment = {**os.environ, "PATH": "", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-P", str(Path(__file__).with_name("helper.py"))]
    helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    _started.append(helper)
    return helper


def _stop(helper: subprocess.Popen[bytes]) -> None:
    helper.kill()
    helper.wait()
    for pipe in filter(None, (helper.stdin, helper.stdout)):
        with contextlib.suppress(OSError):
            pipe.close()


@contextlib.contextmanager
def helpers(warm: int = 0) -> Iterator[None]:
    """Keep helpers for reuse until the outermost such block ends. `warm` of them start right away."""
    global _holders
    with _lock:
        _holders += 1
        _idle.extend([_start() for _ in range(warm - len(_idle))])
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _idle.clear()
                while _started:
                    _stop(_started.pop())


def stop_for_good() -> None:
    """Just before the process ends. After Ctrl-C, threads may still hold helpers, or be about to start one."""
    _lock.acquire()  # and never released, so that no thread starts another
    for helper in _started:
        _stop(helper)


def call(job: str, *arguments: Any) -> Any:
    """Run a function of `helper.py`."""
    with helpers():
        with _lock:
            helper = _idle.pop() if _idle else _start()
        assert helper.stdin and helper.stdout
        try:
            pickle.dump((job, arguments), helper.stdin)
            helper.stdin.flush()
            failure, result = pickle.load(helper.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            _stop(helper)
            raise NativeCrash(f"it crashed with status {helper.returncode}") from None
        with _lock:
            if helper in _started:
                _idle.append(helper)
    if failure:
        raise NativeError(failure)
    return result


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    pool = ThreadPoolExecutor(HELPERS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
