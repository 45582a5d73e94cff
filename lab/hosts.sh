# The test hosts' shell. benchmarks/lab.py runs it as root under lab/seal, as the first process of a PID namespace, so
# that all hosts end with it. It evaluates each line of its input, and ends that line's output with @@ and the exit code.
#
# Host N has the address 10.77.0.N, and its own processes, HOME, /dev/shm, /tmp/ray and sshd. The rest of the disk is shared.

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
export LAB=$HOME/lab
mkdir "$LAB"
for key in login host; do ssh-keygen -q -t ed25519 -N '' -f "$LAB/$key-key"; done
ip link add name switch up type bridge

first_process() { cat "$LAB/$1/pid"; }

# host_up N: boots it, with an empty HOME. Its link ends at the switch's port vN.
host_up() {
  local folder=$LAB/$1
  rm -rf "$folder"
  mkdir -p "$folder/home"
  mkfifo "$folder/booted"
  unshare --fork --kill-child --pid --mount-proc --net --uts --ipc bash "$here/boot.sh" "$1" &>"$folder/boot.log" &
  local outside=$!
  disown
  timeout 20 cat "$folder/booted" || { cat "$folder/boot.log"; return 1; }
  pgrep --parent "$outside" >"$folder/pid"
  ip link delete "v$1" &>/dev/null
  # Its hardware address is fixed, so that the others' ARP caches hold through a reboot.
  ip link add "v$1" up master switch type veth peer eth0 netns "$(first_process "$1")" address "02:00:0a:4d:00:$(printf %02x "$1")"
  on "$1" sh -c "ip address add 10.77.0.$1/24 dev eth0 && ip link set eth0 up"
}

# on N COMMAND...: runs it there, in that host's HOME.
on() {
  local host=$1
  shift
  nsenter --target "$(first_process "$host")" --pid --mount --net --uts --ipc \
    env --ignore-environment bash -c 'set -a; . /run/environment; set +a; cd && exec "$@"' on "$@"
}

processes_of() { pgrep --ns "$(first_process "$1")" --nslist pid; }

host_kill() { kill -KILL "$(first_process "$1")"; } # A power cut.
host_freeze() { kill -STOP $(processes_of "$1"); }
host_thaw() { kill -CONT $(processes_of "$1"); }
link() { ip link set dev "v$1" "$2"; } # link N up|down

# link_rate N RATE: limits both directions, as to 1gbit.
link_rate() {
  local limit=(root tbf rate "$2" burst 1mb latency 50ms)
  tc qdisc replace dev "v$1" "${limit[@]}" && on "$1" tc qdisc replace dev eth0 "${limit[@]}"
}

# strays N: how many of its packets had no route, and so were meant for some place outside the lab.
strays() { on "$1" awk '$1 == "Ip:" { if (!at) { for (i = 2; i <= NF; i++) if ($i == "OutNoRoutes") at = i } else print $at }' /proc/net/snmp; }

while IFS= read -r line; do
  eval "$line" </dev/null 2>&1
  printf '\n@@%s\n' "$?"
done
