#!/bin/sh
# Builds the released commit from git history, for the upgrade test, and prints the directory that holds its
# binary and its manifests.
set -eu
cd "$(dirname "$0")/.."

commit=5ee49c01dba631d1f6b75de59b2b1d3bd1971860
name=flagship-$(printf %.7s $commit)
target=$(mkdir -p "${CARGO_TARGET_DIR:-target}" && cd "${CARGO_TARGET_DIR:-target}" && pwd)
directory=$target/$name

if [ ! -x "$directory/flagship" ]; then
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
        echo "error: this clone lacks the released commit $commit; if it is shallow, run git fetch --unshallow" >&2
        exit 1
    fi
    rm -rf "$directory"
    mkdir -p "$directory/source"
    git archive $commit | tar -x -C "$directory/source"
    cd "$directory/source"

    # As an example, the binary leaves target/debug/flagship alone, and needs the very dependencies that the tests have
    # built. Examples also depend on the testbed, which this one does not use.
    cp src/main.rs "examples/$name.rs"
    : >tests/testbed/src/lib.rs
    # Cargo would give both commits' crates the same file names. A profile setting of their own keeps them apart.
    CARGO_INCREMENTAL=0 cargo build --locked --target-dir "$target" --example "$name" \
        --config profile.dev.package.flagship.codegen-units=15 --config profile.dev.package.testbed.codegen-units=15 >&2
    cp -R manifests "$directory"
    mv "$target/debug/examples/$name" "$directory/flagship"
    rm -rf "$directory/source"
fi
echo "$directory"
