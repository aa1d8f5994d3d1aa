#!/bin/sh
# Runs the tests, having obtained what they need or said what is missing.
#
#   test.sh                   all that need neither a kubelet nor the last release
#   test.sh unit[::TEXT]      the unit tests, or those with TEXT in their name
#   test.sh upgrade[::START]  the upgrade tests, or those whose name begins with START
#   test.sh FILE              tests/FILE.rs
#   test.sh NAME...           suites of tests/e2e, or those of its tests that have NAME in their name
set -eu
cd "$(dirname "$0")/.."

# Most of a test's time goes to waiting for API servers, so run more of them than there are cores.
threads=${TEST_THREADS:-6}

# Prints those of the programs that are not on PATH.
missing() {
    for program; do command -v "$program" >/dev/null || printf ' %s' "$program"; done
}

# Obtains the programs that tests/e2e runs. Fails, with a message of the severity $1, if some are still missing.
obtain_programs() {
    if [ -n "$(missing curl openssl redis-server)" ] && [ "$(missing micromamba mamba conda | wc -w)" -lt 3 ]; then
        extras=$(scripts/tools.sh extras) || exit
        # That openssl looks for its config where it was before the cache moved it into place.
        [ -z "$(missing openssl)" ] || export OPENSSL_CONF=/dev/null
        PATH=$PATH:$extras
    fi
    lacking=$(missing chromium curl openssl redis-server)
    [ -n "$lacking" ] || return 0
    cat >&2 <<END
$1: some tests need these programs, which are not on PATH:$lacking
  On Debian: sudo apt-get install$lacking
  With micromamba, mamba or conda on PATH, all but chromium are fetched without root.
  Other suites run without them, as in: make test ONLY=proxy
END
    return 1
}

filters=
if [ $# -eq 0 ]; then
    obtain_programs error
    scripts/tools.sh >/dev/null
    exec cargo test --locked -- --test-threads="$threads"
elif [ "${1%%::*}" = unit ]; then
    target=--lib
    [ "$1" = unit ] || filters=${1#unit::}
elif [ "${1%%::*}" = upgrade ]; then
    scripts/tools.sh >/dev/null
    FLAGSHIP_TEST_RELEASE=$(scripts/build-last-release.sh)
    export FLAGSHIP_TEST_RELEASE
    target=--test=e2e
    filters="--ignored $1"
    # Each starts three API servers of its own.
    threads=${TEST_THREADS:-1}
elif [ -f "tests/$1.rs" ]; then
    target=--test=$1
else
    obtain_programs warning || true
    scripts/tools.sh >/dev/null
    target=--test=e2e
    for name; do
        if [ -f "tests/e2e/$name.rs" ]; then name=$name::; fi
        filters="$filters $name"
    done
fi

# Cargo would report success for a mistyped name.
# shellcheck disable=SC2086
listed=$(cargo test --locked "$target" -- --list $filters)
case $listed in *': test'*) ;; *) echo "error: no test matches $*" >&2; exit 1 ;; esac
# shellcheck disable=SC2086
exec cargo test --locked "$target" -- --test-threads="$threads" $filters
