# The first process of test host $1. See hosts.sh.
set -eu
home=$LAB/$1/home
hostname "h$1"
ip link set lo up
mkdir -p /tmp/ray
for folder in /run /dev/shm /tmp/ray; do mount --types tmpfs own "$folder"; done

variables=(
  "HOME=$home" USER=root LANG=C.UTF-8 "HOST_IP=10.77.0.$1"
  "PATH=$(dirname "$(command -v python)"):/usr/sbin:/usr/bin:/bin"
  "PYTHONPATH=$(dirname "$0")/on_hosts"
  RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 AWS_EC2_METADATA_DISABLED=true
  RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
)
printf '%s\n' "${variables[@]}" >/run/environment
# Ray's launcher uses login shells, and /etc/profile would give those another PATH.
for file in .bashrc .bash_profile; do echo 'set -a; . /run/environment; set +a' >"$home/$file"; done
cp ~/ray_bootstrap_config.yaml "$home"
cp --preserve=mode "$LAB/login-key" "$home/key"

replace() { cat >"/run/$1" && mount --bind "/run/$1" "/etc/$1"; }
sed -E "s|^(root(:[^:]*){4}):[^:]*|\1:$home|" /etc/passwd | replace passwd # sshd finds HOME there.
echo 'nameserver 127.0.0.1' | replace resolv.conf
{ echo '127.0.0.1 localhost'; printf '10.77.0.%s\n' $(seq 20) | sed -E 's/.*\.([0-9]+)/& h\1/'; } | replace hosts

mkdir /run/sshd
env --ignore-environment /usr/sbin/sshd -f /dev/null -E "$LAB/$1/sshd.log" -h "$LAB/host-key" \
  -o "AuthorizedKeysFile=$LAB/login-key.pub" -o StrictModes=no -o PasswordAuthentication=no -o UseDNS=no \
  -o "SetEnv=${variables[*]}"
: >"$LAB/$1/booted"

# Waiting reaps orphans too. `ray stop` would wait for their zombies.
while true; do
  sleep 3600 &
  wait || true
done
