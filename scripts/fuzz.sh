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

targets=("$@")
((${#targets[@]})) || mapfile -t targets < <(cargo fuzz list)

# The crate has no unsafe code, so no sanitizer is needed, and with none a stable compiler will do.
for target in "${targets[@]}"; do
  mkdir -p "fuzz/corpus/$target"
  # A conversation takes a step for every few bytes, so a long script finds nothing sooner.
  length=4096
  [[ $target != http2_conversation ]] || length=400
  cargo fuzz run --sanitizer none --codegen-units 16 --debug-assertions \
    "$target" "fuzz/corpus/$target" "fuzz/seeds/$target" -- \
    -runs="$inputs" -max_len="$length" -timeout=10 -print_final_stats=1 -verbosity=0
done
