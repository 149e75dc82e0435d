#!/usr/bin/env bash
# Gives each fuzz target, or each that is named, this many inputs.
#
#   scripts/fuzz.sh INPUTS [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."

inputs=$1
shift
export PATH=$PWD/target/tools/bin:$PATH
command -v cargo-fuzz >/dev/null || cargo install --locked --root target/tools cargo-fuzz
# Link-time optimisation takes longer than it saves.
export CARGO_PROFILE_RELEASE_LTO=off

# The crate has no unsafe code, so no sanitizer is needed, and with none a stable compiler will do.
for target in ${*:-$(cargo fuzz list)}; do
  mkdir -p "fuzz/corpus/$target"
  cargo fuzz run --sanitizer none --codegen-units 16 --debug-assertions \
    "$target" "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
    -runs="$inputs" -timeout=10 -print_final_stats=1 -verbosity=0
done
