#!/usr/bin/env bash
# Runs one node of a test cluster: node.sh NAME ADDRESS FILES KUBECONFIG POD_NETWORK
# It must be in network, mount, PID, UTS and cgroup namespaces of its own. FILES holds the node's own directories.
set -euo pipefail
readonly name=$1 address=$2 files=$3 kubeconfig=$4 pod_network=$5

hostname "$name"
sysctl -qw net.ipv4.ip_forward=1
mount --make-rshared /
for directory in /etc/containerd /etc/cni /run/containerd /run/netns /var/lib /var/log; do
  mkdir -p "$directory" "$files$directory"
  mount --bind "$files$directory" "$directory"
done

# Fresh mounts root each cgroup hierarchy at this process's own group.
hierarchies=$(awk '$3 ~ /^cgroup/ {print $2, $3, $4}' /proc/mounts)
umount -R /sys/fs/cgroup
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while read -r directory type options; do
  mkdir -p "$directory"
  mount -t "$type" -o "$options" cgroup "$directory"
done <<<"$hierarchies"

# The kubelet insists on these settings of the whole kernel. It is shown files, so that it changes none.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  file=$(mktemp -p "$files")
  echo "${setting#*=}" >"$file"
  [[ ! -e /proc/sys/${setting%=*} ]] || mount --bind "$file" "/proc/sys/${setting%=*}"
done

containerd --log-level warn &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.1; done
kube-proxy --kubeconfig "$kubeconfig" --conntrack-max-per-core 0 --cluster-cidr "$pod_network" &
kubelet --config "$files/kubelet.json" --kubeconfig "$kubeconfig" --node-ip "$address" &
wait -n
