#!/bin/sh
# Obtains the programs that the tests and the demo run, and prints the directory that holds them.
#
#   tools.sh          kube-apiserver, etcd and kubectl
#   tools.sh node     kubelet, helm, k9s and stern, from conda-forge only
#   tools.sh aws      the AWS CLI, from conda-forge only
#   tools.sh extras   curl, openssl and redis-server, from conda-forge only, for a machine that lacks them
#
# The first set comes from $KUBEBUILDER_ASSETS, else conda-forge, else the projects' own releases. Progress goes to
# standard error. A set appears in the cache only once it is whole, so an interrupted run is simply repeated.
set -eu

kubernetes=1.34.3
etcd=3.6.5
cache=${FLAGSHIP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/flagship}
kubernetes_url=${FLAGSHIP_KUBERNETES_URL:-https://dl.k8s.io/release}
etcd_url=${FLAGSHIP_ETCD_URL:-https://github.com/etcd-io/etcd/releases/download}

say() { echo "$*" >&2; }
die() { say "error: $*"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

from_conda() {
    say "Installing $* from conda-forge with $conda"
    "$conda" create --yes --prefix "$work/env" --override-channels --channel conda-forge "$@" >&2 ||
        die "$conda failed; set KUBEBUILDER_ASSETS to a directory that holds kube-apiserver, etcd and kubectl"
    ln -s env/bin "$work/bin"
}

# Downloads $1 to $2, and compares its SHA-256 with $3.
download() {
    say "Downloading $1"
    curl --fail --location --progress-bar --output "$2" "$1" || die "cannot download $1"
    sum=$(if has sha256sum; then sha256sum; else shasum -a 256; fi <"$2" | cut -d' ' -f1)
    [ "$sum" = "$3" ] || die "the checksum of $1 is $sum, not the published '$3'; nothing was installed"
}

from_releases() {
    has curl || die "install curl, or micromamba"
    [ "$(uname -s)" = Linux ] || die "kube-apiserver is released for Linux only; set KUBEBUILDER_ASSETS"
    case $(uname -m) in x86_64) arch=amd64 ;; aarch64 | arm64) arch=arm64 ;; *) arch=$(uname -m) ;; esac
    mkdir "$work/bin"
    for program in kube-apiserver kubectl; do
        url=$kubernetes_url/v$kubernetes/bin/linux/$arch/$program
        download "$url" "$work/bin/$program" "$(curl -fsSL "$url.sha256" | cut -d' ' -f1)"
    done
    archive=etcd-v$etcd-linux-$arch
    published=$(curl -fsSL "$etcd_url/v$etcd/SHA256SUMS" | grep -F "$archive.tar.gz" | cut -d' ' -f1)
    download "$etcd_url/v$etcd/$archive.tar.gz" "$work/etcd.tar.gz" "$published"
    tar -xzOf "$work/etcd.tar.gz" "$archive/etcd" >"$work/bin/etcd"
    rm "$work/etcd.tar.gz"
    chmod +x "$work"/bin/*
}

set_name=${1:-control-plane}
if [ "$set_name" = control-plane ] && [ -n "${KUBEBUILDER_ASSETS:-}" ]; then
    for program in kube-apiserver etcd kubectl; do
        [ -x "$KUBEBUILDER_ASSETS/$program" ] || die "KUBEBUILDER_ASSETS has no $program; add it, or unset the variable"
    done
    cd "$KUBEBUILDER_ASSETS"
    pwd
    exit
fi

target=$cache/$set_name-$kubernetes
if [ ! -d "$target" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    mkdir -p "$cache"
    work=$(mktemp -d "$cache/partial.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    trap 'exit 130' HUP INT TERM
    case $set_name:$conda in
        control-plane:) from_releases ;;
        control-plane:*) from_conda "kubernetes-server=$kubernetes" "kubernetes-client=$kubernetes" etcd ;;
        node:) die "the node tests take kubelet, helm, k9s and stern from conda-forge; install micromamba" ;;
        node:*) from_conda "kubernetes-node=$kubernetes" kubernetes-helm k9s stern ;;
        aws:) die "the test of credential providers takes the AWS CLI from conda-forge; install micromamba" ;;
        aws:*)
            from_conda 'awscli>=2'
            # The script names its interpreter by a path that is about to move.
            sed -i "1s|$work|$target|" "$work/env/bin/aws"
            ;;
        extras:) die "install curl, openssl and redis-server, or micromamba" ;;
        extras:*) from_conda curl openssl redis-server ;;
        *) die "usage: tools.sh [node | aws | extras]" ;;
    esac
    [ -d "$target" ] || mv "$work" "$target"
fi
echo "$target/bin"
