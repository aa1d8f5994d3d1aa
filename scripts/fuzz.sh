#!/bin/sh
# Runs every fuzz target in turn, and stops at the first finding. Needs cargo-fuzz and a C++ compiler.
#
#   fuzz.sh [SECONDS [TARGET...]]   for SECONDS each, by default 300
set -eu

cd "$(dirname "$0")/.."
seconds=${1:-300}
[ $# -eq 0 ] || shift

for target in ${*:-$(cargo fuzz list)}; do
    mkdir -p "fuzz/corpus/$target"
    # Without unsafe code of our own, a sanitizer would only slow things down and call for a nightly compiler.
    cargo fuzz run --dev --sanitizer none "$target" "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
        -dict="fuzz/dictionaries/$target" -max_len=1024 -timeout=30 -max_total_time="$seconds" -print_final_stats=1
done
