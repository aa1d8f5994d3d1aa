#!/bin/sh
# Installs flagship from a git URL and from `cargo package`'s output, with no protoc or cmake on PATH, and runs both.
#
# The first is the commit HEAD, the second the working tree. Both use the dev profile and one target directory:
# $CARGO_TARGET_DIR, or else one of their own, so that no dependency comes from a build that could see those programs.
set -eu
cd "$(dirname "$0")/.."

root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM
export CARGO_TARGET_DIR="${CARGO_TARGET_DIR:-$root/target/install}"

die() { echo "error: $*" >&2; exit 1; }

# They may share a directory with the compiler, so PATH becomes links to everything else. The first of a name wins.
mkdir "$work/path"
echo "$PATH" | tr : '\n' | while read -r directory; do
    ln -s "$directory"/* "$work/path" 2>/dev/null || true
done
rm -f "$work"/path/protoc* "$work"/path/cmake*
export PATH="$work/path"
unset PROTOC CMAKE
hash -r
for program in protoc cmake; do
    ! command -v $program || die "$program is still on PATH"
done

# Installs into $work/$1, and runs the binary away from its source.
check() (
    prefix=$work/$1
    shift
    cargo install --locked --debug --root "$prefix" "$@"
    rm -rf "$work/source"
    cd "$prefix"
    bin/flagship --version
    bin/flagship crds | grep -q memberclusters.flagship.dev || die "flagship crds does not print MemberCluster"
    bin/flagship config check --config "$root/config/hub.yaml"
)

check git --git "file://$root" --rev "$(git rev-parse HEAD)" flagship

cargo package --locked --allow-dirty --no-verify --package flagship
version=$(cargo pkgid flagship | sed 's/.*[#@]//')
mkdir "$work/source"
# The archive's times are fixed and old, so without -m an earlier run's build would look current.
tar -xzmf "$CARGO_TARGET_DIR/package/flagship-$version.crate" -C "$work/source" --strip-components 1
check package --path "$work/source"

echo "Both installs work."
