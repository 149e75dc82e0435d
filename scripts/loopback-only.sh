#!/usr/bin/env bash
# Runs a command in a network namespace that has only loopback. Some of the managers listen on every
# interface or call their makers, and there they can do neither.
set -euo pipefail

if [[ ${1-} != --inside ]]; then
  exec unshare --net --map-root-user "$0" --inside "$@"
fi
shift
ip link set lo up
exec "$@"
