#!/usr/bin/env bash
# A firmware project's CI step: compile the model, hold it to the board's limits, and keep the reports.
#
#   examples/ci.sh MODEL [more flags for armc compile]
#
# The status is 3 if a limit is broken. With BASELINE=old.pte, it also shows what changed.
set -euo pipefail
model=${1:-$(dirname "$0")/small_cnn.py}
out=${OUT:-build}
mkdir -p "$out"

armc compile "$model" --target ethos-u55-128 --int \
  -o "$out/model.pte" --header "$out/model.h" --json "$out/report.json" --html "$out/report.html" \
  --require-full-delegation --max-sram 256K --max-flash 1M --max-cycles 2M --min-snr 25 "${@:2}"

if [ -n "${BASELINE:-}" ]; then
  armc report "$out/model.pte" --against "$BASELINE"
fi
