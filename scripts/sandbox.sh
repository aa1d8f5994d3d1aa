#!/bin/sh
# Runs a command in fresh user, network, mount, PID, UTS and IPC namespaces, where a real kubelet can run without
# touching the host. Everything that the command started ends with it, and its temporary files go too.
set -eu

namespaces="--net --mount --pid --uts --ipc --fork --kill-child --mount-proc"

case ${FLAGSHIP_SANDBOX:-outside} in
outside)
    for program in unshare ip containerd ctr runc busybox tmux docker-registry; do
        command -v $program >/dev/null ||
            { echo "error: $program is missing; install containerd runc busybox-static iproute2 tmux uidmap docker-registry" >&2; exit 1; }
    done
    if [ "$(id -u)" != 0 ]; then
        FLAGSHIP_SANDBOX=inside exec unshare --map-root-user --map-auto $namespaces "$0" "$@"
    fi
    # Root usually has no subordinate ids, but may write the maps itself.
    FLAGSHIP_SANDBOX=unmapped unshare --user "$0" "$@" &
    child=$!
    trap 'kill -KILL $child' HUP INT TERM
    while [ "$(readlink /proc/$child/ns/user)" = "$(readlink /proc/$$/ns/user)" ]; do sleep 0.05; done
    echo '0 0 65536' >/proc/$child/gid_map
    echo '0 0 65536' >/proc/$child/uid_map
    wait $child
    ;;
unmapped)
    while [ "$(id -u)" != 0 ]; do sleep 0.05; done
    FLAGSHIP_SANDBOX=inside exec unshare $namespaces "$0" "$@"
    ;;
inside)
    ip link set lo up
    ip address add 192.0.2.10/32 dev lo
    mount --make-rshared /
    for directory in /run /var/lib /var/log /opt; do mount -t tmpfs tmpfs $directory; done
    # The end of process 1 kills whatever would have removed these files from the host's disk.
    export TMPDIR=/run/tmp
    mkdir -m 1777 $TMPDIR
    # Not exec: as process 1, this shell reaps the containers' orphans.
    "$@"
    exit
    ;;
esac
