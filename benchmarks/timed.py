"""Runs a command, and prints its wall time in seconds and the peak memory of its largest process in MiB.

Linux starts a child's peak at its parent's size, so the parent has to be a process as small as this one.
"""

import resource
import subprocess
import sys
import time

start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(status)
