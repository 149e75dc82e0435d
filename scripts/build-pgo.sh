#!/usr/bin/env bash
# Builds target/pgo/fleetgate, optimised for what the benchmark's workloads make it do.
set -euo pipefail
cd "$(dirname "$0")/.."

host=$(rustc --print host-tuple)
merge=$(rustc --print sysroot)/lib/rustlib/$host/bin/llvm-profdata
[[ -x $merge ]] || rustup component add llvm-tools
folder=$PWD/target/pgo
binary=$folder/$host/release/fleetgate

# With --target, the flags do not reach build scripts and macros.
build() {
  RUSTFLAGS=$1 cargo build --locked --release --bin fleetgate --target "$host" --target-dir "$folder"
}

build "-Cprofile-generate=$folder/counts"
rm -rf "$folder/counts"
BENCH_BINARY=$binary make bench PROFILE=quick SUITES=train
"$merge" merge --output "$folder/profile" "$folder/counts"
build "-Cprofile-use=$folder/profile"
cp "$binary" "$folder/fleetgate"
