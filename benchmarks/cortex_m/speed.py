"""python -m benchmarks.cortex_m.speed PROGRAM.pte...

Writes the C of programs for cortex-m0plus, cortex-m4 or cortex-m55, builds it with GCC at -O2, and counts the
instructions of `forward` under QEMU, beside armc's estimate. The inputs are whatever the self-test left behind.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.firmware import toolchains

_MAIN = """
#include <stdio.h>
#include "model.h"
#define SYSTICK ((volatile uint32_t *)0xe000e010u) /* control, reload, current */
int main(void)
{
    int status = model_self_test();
    SYSTICK[1] = 0xffffff;
    SYSTICK[2] = 0;
    SYSTICK[0] = 5;
    status |= model_forward();
    unsigned long ticks = 0x1000000 - SYSTICK[2], has_wrapped = SYSTICK[0] >> 16 & 1;
    FILE *file = fopen("ticks.txt", "w");
    fprintf(file, "%lu", ticks);
    fclose(file);
    return status || has_wrapped;
}
"""


def measure(program: Path, folder: Path) -> str:
    record = folder / "report.json"
    toolchains.run(sys.executable, "-m", "armc", "report", program, "--firmware", folder / "c", "--json", record)
    report = json.loads(record.read_text())
    core, estimate = report["target"], report["methods"][0]["cpu_instructions"]
    (folder / "main.c").write_text(_MAIN)
    status = toolchains.emulate(core, folder, "-Ic", "main.c", toolchains.compiled(folder / "c/model.c", core))
    if status:
        sys.exit(f"{program} fails its self-test, or runs too long for the board's clock")
    count = round(int((folder / "ticks.txt").read_text()) * toolchains.INSTRUCTIONS_PER_TICK[core])
    return f"{program} on a {core}: {count:,} instructions; the estimate is off by {estimate / count - 1:+.1%}"


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as name:
            print(measure(Path(argument), Path(name)), flush=True)
