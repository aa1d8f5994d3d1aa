#!/bin/sh
# Builds the Dockerfile with buildah and no registry, and runs the result. Needs root, on Debian.
#
# The builder's base is a stand-in that mounts this machine's /usr, toolchain and crates, and the profile is dev. The
# image itself starts from scratch, so it is made just as a released one is.
set -eu
cd "$(dirname "$0")/.."

die() { echo "error: $*" >&2; exit 1; }

command -v buildah >/dev/null || die "install buildah"
[ "$(id -u)" = 0 ] || die "run this as root"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM
target=${CARGO_TARGET_DIR:-$PWD/target/install}
crates=${CARGO_HOME:-$HOME/.cargo}
toolchain=$(rustc --print sysroot)
mkdir -p "$target"
cargo fetch --locked

# A store of its own, and neither overlays nor a runtime, which a container may lack.
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs "$@"; }

base=$(buildah from scratch)
files=$(buildah mount "$base")
mkdir -m 1777 "$files/tmp"
(cd / && tar -c bin lib* sbin etc/alternatives etc/ld.so.cache etc/os-release etc/ssl/certs/ca-certificates.crt \
    var/lib/dpkg/status) | tar -x -C "$files"
buildah config --env "PATH=$toolchain/bin:/usr/bin:/usr/sbin" --env "CARGO_HOME=$crates" --env CARGO_NET_OFFLINE=true \
    --env "CARGO_TARGET_DIR=$target" --env CARGO_INCREMENTAL=0 "$base"
buildah commit --quiet "$base" localhost/builder

buildah build --pull-never --build-arg BUILDER=localhost/builder --build-arg PROFILE=dev --tag localhost/flagship \
    --volume /usr:/usr:ro --volume "$toolchain:$toolchain:ro" --volume "$crates:$crates" --volume "$target:$target" .

declared=$(buildah inspect --type image --format '{{.OCIv1.Config.User}} {{.OCIv1.Config.Entrypoint}}' localhost/flagship)
[ "$declared" = '65532:65532 [/usr/local/bin/flagship]' ] || die "the user and entrypoint are $declared"

container=$(buildah from --pull-never localhost/flagship)
files=$(buildah mount "$container")
grep -q 'BEGIN CERTIFICATE' "$files/etc/ssl/certs/ca-certificates.crt" || die "the image has no CA roots"
writable=$(find "$files" ! -type l \( ! -user 0 -o -perm /022 \))
[ -z "$writable" ] || die "others than root may write $writable"
echo "Beside the binary, the image holds $(du -sk --exclude flagship "$files" | cut -f1) KiB."

run() { buildah run --volume "$PWD/config:/etc/flagship:ro" "$container" flagship "$@"; }
run --version
run config check --config /etc/flagship/hub.yaml
echo "The image works."
