#!/bin/bash
# Runs a command as two ranks in two routed subnets, of which rank 0 starts late. The ranks share a GPU.
#
#     tests/subnets.sh 90 cargo run --release --example train_text
#
# It needs `ip`, and user namespaces. The subnets exist only inside those.
set -euo pipefail
if [ -z "${IS_ROUTER:-}" ]; then
    IS_ROUTER=1 exec unshare --map-root-user --net "$0" "$@"
fi
late=$1
shift
echo 1 > /proc/sys/net/ipv4/ip_forward
export WORLD_SIZE=2 MASTER_ADDR=10.0.0.2 MASTER_PORT=29500 NCCL_SOCKET_IFNAME=uplink

# Waits for its link to the router, and then for so many seconds.
run_rank() {
    until ip address add "10.0.$RANK.2/24" dev uplink 2> /dev/null; do sleep 0.1; done
    ip link set lo up && ip link set uplink up && ip route add default via "10.0.$RANK.1" && sleep "$1" && exec "${@:2}"
}
export -f run_rank

ranks=()
for rank in 0 1; do
    RANK=$rank NCCL_HOSTID=rank$rank unshare --net bash -c 'run_rank "$@"' - $((rank == 0 ? late : 0)) "$@" &
    ranks+=($!)
    while [ "/proc/$!/ns/net" -ef /proc/self/ns/net ]; do sleep 0.1; done
    ip link add "to$rank" type veth peer name uplink netns $!
    ip address add "10.0.$rank.1/24" dev "to$rank"
    ip link set "to$rank" up
done
wait "${ranks[0]}" && wait "${ranks[1]}"
