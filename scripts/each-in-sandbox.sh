#!/bin/sh
# Runs each of a test program's ignored tests in a sandbox of its own, since each needs a whole container runtime.
set -eu
tests=$("$1" --list --ignored --skip upgrade:: | sed -n "/${ONLY:-.}/s/: test\$//p")
[ -n "$tests" ] || { echo "error: no test matches" >&2; exit 1; }

TMPDIR=$(mktemp -d)
export TMPDIR
trap 'rm -rf "$TMPDIR"' EXIT
trap 'exit 130' HUP INT TERM

for name in $tests; do
    "$(dirname "$0")/sandbox.sh" "$1" --ignored --exact "$name"
    case $name in proxy::* | acr_pull::* | csr_approver::*)
        echo "$name, through a tunnel"
        FLAGSHIP_TEST_TUNNEL=1 "$(dirname "$0")/sandbox.sh" "$1" --ignored --exact "$name"
    esac
    # Checks that the sandbox has a temporary directory of its own. A few runs that used the host's would fill a disk.
    [ -z "$(ls -A "$TMPDIR")" ] || { echo "error: $name left files in the host's TMPDIR: $(ls -A "$TMPDIR")" >&2; exit 1; }
done
