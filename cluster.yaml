# Three Debian or Ubuntu machines that you can reach by ssh. Edit the addresses and the login; then, in this folder:
#
#   ray up -y cluster.yaml
#   ray submit cluster.yaml examples/digits.py
#   ray down -y cluster.yaml
cluster_name: raymx

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519 # It is copied to the head, which sets up the workers.

# `ray up` makes a token and gives it to every node. Without one, whoever reaches Ray's ports can run code.
auth_mode: token

file_mounts:
  ~/raymx: .
rsync_exclude: ["**/.git", "**/.venv*", "**/runs"]

setup_commands:
  # MXNet's wheel needs the two libraries.
  - >-
    export DEBIAN_FRONTEND=noninteractive; as_root=$([ "$(id -u)" = 0 ] || echo sudo -E);
    $as_root apt-get update -qq && $as_root apt-get install -y -qq libgomp1 libquadmath0 python3-venv
  - python3 -m venv ~/raymx-env && ~/raymx-env/bin/pip install -q "$HOME/raymx[examples]"
  # Ray's later commands, `ray submit` among them, find their Python through .bashrc.
  - grep -q raymx-env ~/.bashrc || echo '. ~/raymx-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # RAY_enable_autoscaler_v2=0: under the local provider, Ray 2.61's default autoscaler stops launching workers.
  # RAY_health_check_*: Ray marks a lost node dead in about 5 s instead of 60, and so stops placing actors there.
  # raymx notices a loss by its own heartbeats either way. Raise these if nodes drop out under heavy load.
  - >-
    RAY_enable_autoscaler_v2=0
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=1000 RAY_health_check_failure_threshold=3
    ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
