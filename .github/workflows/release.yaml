name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  IMAGE: ${{ vars.IMAGE }}
  TAG: ${{ github.ref_name }}

defaults:
  run:
    # Named, so that a pipeline fails with any of its commands.
    shell: bash

jobs:
  settings:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Check the tag and the image's name
        run: |
          grep -qxF "version = \"${TAG#v}\"" Cargo.toml || { echo "::error::$TAG is not the version in Cargo.toml"; exit 1; }
          [[ $IMAGE == */* ]] || { echo "::error::set the variable IMAGE to REGISTRY/PATH/flagship"; exit 1; }

  ci:
    needs: settings
    uses: ./.github/workflows/ci.yaml

  linux:
    needs: ci
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, arch: amd64}
          - {runner: ubuntu-24.04-arm, arch: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Build and run the image
        run: |
          docker build --tag "flagship:$ARCH" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --label "org.opencontainers.image.version=${TAG#v}" .
          docker run --name built --read-only --volume "$PWD/config:/etc/flagship:ro" "flagship:$ARCH" \
            config check --config /etc/flagship/hub.yaml
          docker save --output "image-$ARCH.tar" "flagship:$ARCH"
      - name: Pack the image's binary
        run: |
          docker cp built:/usr/local/bin/flagship .
          tar -czf "flagship-$TAG-linux-$ARCH.tar.gz" flagship LICENSE README.md
      - uses: actions/upload-artifact@v4
        with:
          name: linux-${{ matrix.arch }}
          path: |
            flagship-*.tar.gz
            image-*.tar
          if-no-files-found: error

  macos:
    needs: ci
    strategy:
      matrix:
        include:
          - {runner: macos-15-intel, arch: amd64}
          - {runner: macos-15, arch: arm64}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Build, run and pack the binary
        run: |
          cargo build --locked --release --bin flagship
          cp target/release/flagship .
          ./flagship config check --config config/hub.yaml
          tar -czf "flagship-$TAG-darwin-$ARCH.tar.gz" flagship LICENSE README.md
      - uses: actions/upload-artifact@v4
        with:
          name: darwin-${{ matrix.arch }}
          path: flagship-*.tar.gz
          if-no-files-found: error

  package:
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - name: Make the charts, Gardener's registration and krew's manifest
        run: scripts/package.sh "${TAG#v}" "$IMAGE" dist "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$TAG"
      - uses: actions/upload-artifact@v4
        with:
          name: package
          path: |
            dist/*.tgz
            dist/*.yaml
          if-no-files-found: error

  # The only job that may write, so nothing is published unless everything was built, and no build script sees a token.
  publish:
    needs: package
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/download-artifact@v4
        with: {merge-multiple: true}
      - name: Push the image and the charts
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for arch in amd64 arm64; do
            docker load --input "image-$arch.tar"
            docker tag "flagship:$arch" "$IMAGE:${TAG#v}-$arch"
            docker push "$IMAGE:${TAG#v}-$arch"
          done
          docker buildx imagetools create --tag "$IMAGE:${TAG#v}" "$IMAGE:${TAG#v}"-{amd64,arm64}
          helm registry login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          for chart in flagship-*.tgz; do
            helm push "$chart" "oci://${IMAGE%/*}/charts"
          done
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          files=(flagship-*.tar.gz flagship-*.tgz controller-registration.yaml flagship.yaml)
          sha256sum "${files[@]}" >SHA256SUMS
          gh release create "$TAG" --verify-tag --generate-notes --notes "Image: \`$IMAGE:${TAG#v}\`" \
            --prerelease=${{ contains(github.ref_name, '-') }} "${files[@]}" SHA256SUMS
