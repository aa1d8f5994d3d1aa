#!/bin/sh
# The quick checks of what is shipped: workflows, alerts, the dashboard's syntax, dependencies and the crate's files.
#
# The programs come from conda-forge, and are cached as tools.sh's are. conda-forge has no promtool, so that is the one
# on PATH, or else is unpacked from Debian's package, since installing that would start a server.
set -eu
cd "$(dirname "$0")/.."

pins="actionlint=1.7.12 cargo-deny=0.19.0 kustomize=5.8.1 shellcheck=0.11.0"
prometheus=2.42.0
cache=${FLAGSHIP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/flagship}
monitoring=manifests/components/monitoring

say() { echo "$*" >&2; }
die() { say "error: $*"; exit 1; }
step() { say "-- $*"; "$@"; }

mkdir -p "$cache"
work=$(mktemp -d "$cache/partial.XXXXXX")
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM

linters=$cache/packaging-$(echo "$pins" | cksum | cut -d' ' -f1)
if [ ! -d "$linters" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || die "install micromamba"
    say "Installing $pins from conda-forge with $conda"
    # shellcheck disable=SC2086
    "$conda" create --yes --quiet --prefix "$work/env" --override-channels --channel conda-forge $pins >&2
    [ -d "$linters" ] || mv "$work/env" "$linters"
fi
PATH=$linters/bin:$PATH:$cache/promtool-$prometheus

if ! command -v promtool >/dev/null; then
    say "Unpacking promtool $prometheus from Debian's package"
    (cd "$work" && apt-get download -qq "prometheus=$prometheus*") ||
        die "put promtool on PATH, or on Debian 12 run apt-get update"
    mkdir "$work/promtool"
    dpkg-deb --fsys-tarfile "$work"/prometheus_*.deb | tar -x -C "$work/promtool" --strip-components 3 ./usr/bin/promtool
    mv "$work/promtool" "$cache/promtool-$prometheus"
fi

step actionlint .github/workflows/*.yaml

# A PrometheusRule's spec is a rule file.
sed '1,/^spec:/d' $monitoring/alerts.yaml >"$work/rules.yaml"
cp tests/alerts.yaml "$work/tests.yaml"
step promtool check rules --lint-fatal "$work/rules.yaml"
step promtool test rules "$work/tests.yaml"
sed -n 's/^ *- alert: //p' "$work/rules.yaml" | while read -r alert; do
    grep -qw "alertname: $alert" tests/alerts.yaml || die "tests/alerts.yaml does not test $alert"
    grep -qx "### $alert" docs/operations/monitoring.md || die "docs/operations/monitoring.md does not explain $alert"
done

# promtool parses only rules, so each of the dashboard's queries becomes one.
{
    echo 'groups: [{name: dashboard, rules: ['
    grep -oE '"expr": *"([^"\\]|\\.)*"' $monitoring/dashboard.json |
        sed 's/[$]__rate_interval/5m/g' | awk '{ print "  {record: query" NR ", " $0 "}," }'
    echo '  ]}]'
} >"$work/dashboard.yaml"
step promtool check rules "$work/dashboard.yaml"
step kustomize build $monitoring --output "$work/monitoring.yaml"

step cargo-deny --locked check --deny warnings licenses bans sources

step cargo package --locked --allow-dirty --list --package flagship >"$work/packaged"
missing=$(find Cargo.lock LICENSE README.md build.rs config manifests proto src -type f | grep -vxFf "$work/packaged" || true)
[ -z "$missing" ] || die "the package lacks $missing; see include in Cargo.toml"
