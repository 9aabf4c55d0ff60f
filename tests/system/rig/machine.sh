#!/usr/bin/env bash
# machine.sh NAME: a stand-in for a virtual machine, for nsenter to run commands in. It has its own network, processes
# and host name, and its own copies of /etc, /usr and /var. It prints "ready", and lasts until its input ends.
set -euo pipefail

if (($$ != 1)); then
    exec unshare --net --pid --uts --fork --kill-child --mount-proc "$0" "$@"
fi

# With an empty /run, a package's scripts can't reach the real machine's systemd.
mount -t tmpfs -o mode=755 tmpfs /run
[[ -L /lib ]] || { echo "/lib is not part of /usr, so a package would change the real machine" >&2 && exit 1; }
for name in etc usr var; do
    changes=/run/changes/$name
    mkdir -p "$changes"/{upper,work}
    mount -t overlay -o "lowerdir=/$name,upperdir=$changes/upper,workdir=$changes/work" overlay "/$name"
done

hostname "$1"
echo "127.0.0.1 localhost $1" >/etc/hosts
ip link set lo up
echo ready
cat >/dev/null
