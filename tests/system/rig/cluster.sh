#!/usr/bin/env bash
# Run COMMAND against a real cluster of several nodes. Each node has its own network,
# PID, mount and UTS namespaces, with containerd, a kubelet and kube-proxy.
# It needs root and cgroup v1.
#
#   NODES=3 IMAGES="pause.tar app.tar" cluster.sh COMMAND...
#
# COMMAND runs beside the control plane at 198.18.0.1, where 198.18.1.0/24 is local too.
# Node N is nodeN at 198.18.0.1N, with pods in 198.18.10N.0/24. Services work.
# Pods send DNS queries to 198.18.0.1, where nothing answers unless COMMAND does.
# Inside COMMAND:
#
#   cluster.sh add N          boot a node and wait until it is Ready
#   cluster.sh power-off N    unplug it and kill it: no FIN or reset leaves it
#   cluster.sh images N ...   run `ctr images ...` on it, to import or tag an image
#   cluster.sh ip N ...       run `ip ...` on it
#
# Everything ends with COMMAND. Logs stay in $RIG_STATE. No image is pulled. Each node has IMAGES, which must
# include one named registry.k8s.io/pause:3.10. Needs:
# apt-get install containerd runc iptables nftables conntrack containernetworking-plugins
set -euo pipefail
self=$(realpath "$0")
here=$(dirname "$self")
cgroups=(cpu cpuacct cpuset memory devices freezer blkio pids systemd)

# Nest below our own cgroups (v1), so that the limits on this shell apply to pods too, and cap the whole cluster.
isolate() {
    ((EUID == 0)) || { echo "the cluster needs root" >&2; exit 1; }
    for c in "${cgroups[@]}"; do
        [[ -f /sys/fs/cgroup/$c/tasks ]] || { echo "the cluster needs cgroup v1, and /sys/fs/cgroup/$c is not that" >&2; exit 1; }
    done
    groups=()
    for c in "${cgroups[@]}"; do
        parent=/sys/fs/cgroup/$c$(sed -nE "s/^[0-9]+:(name=)?$c://p" /proc/self/cgroup)
        mkdir "$parent/rig-$$"
        groups+=("$parent/rig-$$")
        case $c in
        cpuset) for f in cpuset.cpus cpuset.mems; do cat "$parent/$f" >"$parent/rig-$$/$f"; done ;;
        memory) echo 8G >"$parent/rig-$$/memory.limit_in_bytes" ;;
        pids) echo 4096 >"$parent/rig-$$/pids.max" ;;
        esac
    done
    trap 'find "${groups[@]}" -depth -type d -delete' EXIT
    (
        for group in "${groups[@]}"; do echo "$BASHPID" >"$group/cgroup.procs"; done
        exec unshare --net --pid --fork --kill-child --mount-proc --cgroup "$self" --isolated "$@"
    )
}

start_cluster() {
    export RIG_STATE=${RIG_STATE:-$(mktemp -d)/state}
    export KUBECONFIG=$RIG_STATE/admin.kubeconfig
    ip link set lo up
    ip addr add 198.18.1.1/24 dev lo
    ip link add lan type bridge
    ip addr add 198.18.0.1/24 dev lan
    ip link set lan up
    sysctl -qw net.ipv4.ip_forward=1
    API_ADDRESS=198.18.0.1 API_PORT=6443 APISERVER_ARGS=--kubelet-preferred-address-types=InternalIP \
        CONTROLLERS='*,-node-ipam-controller' "$here/control-plane.sh" up >/dev/null
    kubectl apply -f - >/dev/null <<YAML
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
endpoints: [{addresses: [198.18.0.1]}]
ports: [{name: https, port: 6443}]
YAML
    kube-scheduler --kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port=0 >"$RIG_STATE/kube-scheduler.log" 2>&1 &
    local booting=()
    for n in $(seq "${NODES:-2}"); do
        add "$n" &
        booting+=($!)
    done
    for pid in "${booting[@]}"; do wait "$pid"; done
    "$@"
}

add() {
    local n=$1 state=$RIG_STATE/node$1
    rm -rf "$state" && mkdir "$state"
    unshare --net --pid --fork --kill-child --mount-proc --uts "$self" --node "$n" </dev/null >"$state/boot.log" 2>&1 &
    local pid=$!
    disown "$pid"
    echo "$pid" >"$state/pid"
    until [[ $(readlink "/proc/$pid/ns/net") != "$(readlink /proc/self/ns/net)" ]]; do sleep 0.05; done
    ip link add "node$n" master lan up type veth peer name eth0 netns "$pid"
    ip route replace "198.18.10$n.0/24" via "198.18.0.1$n"
    kubectl wait --for=create --timeout=90s "node/node$n" >/dev/null
    kubectl wait --for=condition=Ready --timeout=90s "node/node$n" >/dev/null
}

power_off() {
    ip link delete "node$1"
    kill -KILL "$(<"$RIG_STATE/node$1/pid")"
}

images() {
    ctr --address "/proc/$(<"$RIG_STATE/node$1/pid")/root/run/containerd/containerd.sock" -n k8s.io images "${@:2}"
}

# The first process of node N.
boot_node() {
    local n=$1 state=$RIG_STATE/node$1
    hostname "node$n"
    until ip link set eth0 up 2>/dev/null; do sleep 0.05; done
    ip link set lo up
    ip addr add "198.18.0.1$n/24" dev eth0
    ip route add default via 198.18.0.1
    sysctl -qw net.ipv4.ip_forward=1

    mount -t tmpfs tmpfs /sys/fs/cgroup
    for c in "${cgroups[@]}"; do
        mkdir "/sys/fs/cgroup/$c"
        mount -t cgroup -o "${c/systemd/none,name=systemd}" cgroup "/sys/fs/cgroup/$c"
    done
    for dir in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$dir"; done
    # The kubelet writes machine-wide sysctls as it starts. Give it private files instead.
    for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp -p /run)
        echo "${setting#*=}" >"$file"
        mount --bind "$file" "/proc/sys/${setting%=*}"
    done
    mount --make-rshared /

    mkdir "$state/cni"
    cat >"$state/containerd.toml" <<TOML
version = 2
root = "$state/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10"
restrict_oom_score_adj = true # Root here lacks CAP_SYS_RESOURCE.
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$state/cni"}
TOML
    cat >"$state/cni/rig.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "rig", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "198.18.10$n.0/24", "routes": [{"dst": "198.18.0.0/15"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}]}
JSON
    cat >"$state/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 198.18.0.1$n
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}} # Private network.
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
clusterDNS: [198.18.0.1]
clusterDomain: cluster.local
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
YAML
    containerd --config "$state/containerd.toml" >"$state/containerd.log" 2>&1 &
    # The zeros keep it from writing conntrack's machine-wide settings.
    kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode "${PROXY_MODE:-iptables}" --oom-score-adj 0 \
        --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
        >"$state/kube-proxy.log" 2>&1 &
    until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.1; done
    for image in $IMAGES; do ctr -n k8s.io images import "$image"; done
    kubelet --config "$state/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip "198.18.0.1$n" >"$state/kubelet.log" 2>&1 &
    wait
}

PATH=$PATH:/usr/sbin:/sbin
case ${1:-} in
--isolated) shift && start_cluster "$@" ;;
--node) boot_node "$2" ;;
add) add "$2" ;;
power-off) power_off "$2" ;;
images) images "${@:2}" ;;
ip) nsenter --net --target "$(<"$RIG_STATE/node$2/pid")" ip "${@:3}" ;;
*) isolate "$@" ;;
esac
