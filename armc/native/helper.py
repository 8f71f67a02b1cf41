"""The helper process: takes pickled jobs from armc on standard input, and answers on standard output."""

import array
import math
import os
import pickle
import signal
import sys
from typing import Any


def vela(family: str, tosa: bytes, system: str, options: str) -> dict[str, Any]:
    from ethosu import regor

    result = regor.compile(family, tosa, "TOSA", system, options=options, verbose=False)
    tables = result.opt_database.tables if result.opt_database else {}

    def rows(name: str) -> list[dict[str, str]]:
        return (
            [dict(zip(tables[name].header, row, strict=False)) for row in tables[name].data] if name in tables else []
        )

    decoding = {row["id"]: row["wd_cycles"] for row in rows("perf_debug_wd")}
    sources = {row["id"]: row for row in rows("source")}
    operations, source = rows("perf"), None
    for row in reversed(operations):
        # Where Vela makes several operations of one, only the last may know where it came from.
        source = sources.get(row["source_id"], source)
        row["wd_cycles"] = decoding.get(row["id"]) or "0"
        if source:
            row["source_id"] = source["id"]
            row["outputs"] = str(math.prod(int(source[f"ofm_{axis}"]) for axis in "whd"))
    layers = [row for row in operations if row["id"] in decoding]

    def ports(tensors: list[Any]) -> list[tuple[int, ...]]:
        return [(*each.shape, each.element_size, each.address, each.region) for each in tensors]

    return {
        "commands": bytes(result.command_stream),
        "weights": bytes(result.read_only.data) if result.read_only else b"",
        "scratch": result.scratch.size if result.scratch else 0,
        "fast_scratch": result.scratch_fast.size if result.scratch_fast else 0,
        "inputs": ports(result.inputs),
        "outputs": ports(result.outputs),
        "cycles": result.perf_report.totalCycles,
        "decoder_waits": sum(max(int(row["wd_cycles"]) - int(row["op_cycles"]), 0) for row in layers),
        "fetch_waits": sum(max(int(row["op_cycles"]) - int(row["npu_cycles"]), 0) for row in layers),
        "tables": {"source": rows("source"), "perf": operations},
    }


def reference(tosa: bytes, inputs: list[Any]) -> list[Any]:
    import numpy as np
    import tosa_reference_model

    outputs, status = tosa_reference_model.run(tosa, inputs)
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise ValueError(f"its status is {status.name}")
    return [np.array(output) for output in outputs]


def decode_weights(stream: bytes) -> Any:
    import numpy as np
    from ethosu import mlw_codec

    return np.frombuffer(array.array("h", mlw_codec.decode(bytearray(stream)) if stream else ()), np.int16)


JOBS: dict[str, Any] = {"vela": vela, "reference": reference, "decode_weights": decode_weights}


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # armc stops its helpers itself
    answers = os.fdopen(os.dup(1), "wb")
    if not os.environ.get("ARMC_VERBOSE"):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)
    while True:
        try:
            job, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            answer = ("", JOBS[job](*arguments))
        except Exception as error:
            answer = (str(error) or type(error).__name__, None)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
