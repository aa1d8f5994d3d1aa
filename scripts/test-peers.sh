#!/bin/sh
# Runs the tests against other projects' real programs, which are in the folder that FLAGSHIP_PEERS names, and against
# the operator in tests/peers/operator. Those listen on every address, so they run in sandbox.sh, which has only loopback.
#
#   test-peers.sh [TEXT]    all of them, or those with TEXT in their name
#   test-peers.sh operator  the operator's alone, which needs only Go
#   test-peers.sh read_only `join --read-only` alone, which needs only a newer kube-apiserver
#   test-peers.sh gardener  Gardener's alone, which need only its resource manager and Fleet
set -eu
cd "$(dirname "$0")/.."

die() { echo "error: $*" >&2; exit 1; }

# The sandbox hides /opt and /var/lib, where the folder may be.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
trap 'exit 130' HUP INT TERM

if [ $# -eq 0 ] || [ "$*" = read_only ]; then
    [ -x "${FLAGSHIP_PEERS:-}/kube-apiserver" ] || die "set FLAGSHIP_PEERS to a folder that holds kube-apiserver 1.36 or later"
    cp "$FLAGSHIP_PEERS/kube-apiserver" "$copy"
fi
if [ $# -eq 0 ] || [ "${1#gardener}" != "$1" ]; then
    [ -f "${FLAGSHIP_TEST_CRDS:-}/fleet-all.yaml" ] ||
        die "set FLAGSHIP_TEST_CRDS to a folder with Gardener's and Fleet's CRDs; see docs/development/testing.md"
    for program in gardener-resource-manager fleetcontroller fleetagent; do
        [ -x "${FLAGSHIP_PEERS:-}/$program" ] || die "set FLAGSHIP_PEERS to a folder that holds $program"
        cp "$FLAGSHIP_PEERS/$program" "$copy"
    done
fi
case $* in operator | read_only | gardener*) needs_argocd=false ;; *) needs_argocd=true ;; esac
if $needs_argocd; then
    [ -n "${FLAGSHIP_PEERS:-}" ] || die "set FLAGSHIP_PEERS to a folder that holds argocd; see docs/development/testing.md"
    [ -x "$FLAGSHIP_PEERS/argocd" ] || die "$FLAGSHIP_PEERS has no program argocd; put Argo CD's CLI there"
    [ -f "${FLAGSHIP_TEST_CRDS:-}/argocd-applicationset.yaml" ] ||
        die "set FLAGSHIP_TEST_CRDS to a folder with Argo CD's CRDs; see docs/development/testing.md"
    for program in curl git redis-server; do
        command -v $program >/dev/null || die "$program is missing; install it"
    done
    cp "$FLAGSHIP_PEERS/argocd" "$copy"
    [ ! -f "$FLAGSHIP_PEERS/install.yaml" ] || cp "$FLAGSHIP_PEERS/install.yaml" "$copy"
fi
if [ $# -eq 0 ] || [ "$*" = operator ]; then
    command -v go >/dev/null || die "the test's operator is built with Go; install it"
    go build -C tests/peers/operator -buildvcs=false -o "$copy/widget-operator"
fi
scripts/tools.sh >/dev/null
scripts/tools.sh node >/dev/null

listed=$(cargo test --locked --test peers -- --ignored --list "$@")
case $listed in *': test'*) ;; *) die "no test matches $*" ;; esac
FLAGSHIP_PEERS=$copy cargo --config "target.'cfg(unix)'.runner = '$PWD/scripts/sandbox.sh'" \
    test --locked --test peers -- --ignored --test-threads=1 "$@"
