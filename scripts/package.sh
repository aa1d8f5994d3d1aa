#!/bin/sh
# Makes what a release ships beside its image and binaries. Needs helm.
#
#   package.sh VERSION IMAGE DIRECTORY [URL]
#
# Into DIRECTORY go the two charts, with IMAGE as their repository, and Gardener's controller-registration.yaml. Given the
# URL from which the binaries' archives in DIRECTORY will be downloaded, it adds krew's manifest, flagship.yaml.
set -eu
[ $# -ge 3 ] || { echo "usage: package.sh VERSION IMAGE DIRECTORY [URL]" >&2; exit 2; }
version=$1 image=$2 url=${4:-}
mkdir -p "$3"
out=$(cd "$3" && pwd)
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM

for chart in flagship flagship-agent; do
    cp -RL "manifests/charts/$chart" "$work"
    sed "s|^  repository: flagship\$|  repository: $image|" "manifests/charts/$chart/values.yaml" >"$work/$chart/values.yaml"
    helm package "$work/$chart" --version "$version" --app-version "$version" --destination "$out" >/dev/null
done

{
    cat manifests/gardener/controller-registration.yaml
    echo "  rawChart: $(base64 <"$out/flagship-$version.tgz" | tr -d '\n')"
} >"$out/controller-registration.yaml"

[ -n "$url" ] || exit 0
{
    cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: flagship
spec:
  version: v$version
  homepage: ${url%%/releases/*}
  shortDescription: Use many clusters as one
  description: |
    Runs kubectl and other tools on every context of a kubeconfig at once, and joins clusters to a flagship hub.
  platforms:
END
    for platform in darwin-amd64 darwin-arm64 linux-amd64 linux-arm64; do
        archive=flagship-v$version-$platform.tar.gz
        sum=$(sha256sum "$out/$archive")
        cat <<END
    - selector:
        matchLabels: {os: ${platform%-*}, arch: ${platform#*-}}
      uri: $url/$archive
      sha256: "${sum%% *}"
      bin: flagship
END
    done
} >"$out/flagship.yaml"
