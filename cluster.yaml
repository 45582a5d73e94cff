# Three Debian or Ubuntu machines that you can reach by ssh. Edit the addresses and the login; then, in this folder:
#
#   ray up -y cluster.yaml
#   raymx submit --cluster cluster.yaml examples/digits.py
#   raymx logs --cluster cluster.yaml digits --follow
#   ray down -y cluster.yaml
cluster_name: raymx

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  # This key is copied to the head, which sets up the workers. So make one for the cluster alone:
  #   ssh-keygen -t ed25519 -N '' -f ~/.ssh/raymx_cluster && ssh-copy-id -i ~/.ssh/raymx_cluster ubuntu@HOST
  ssh_private_key: ~/.ssh/raymx_cluster

# `ray up` makes a token and gives it to every node. Without one, whoever reaches Ray's ports can run code.
auth_mode: token

# Every node gets these, so name nothing that holds a secret.
file_mounts:
  ~/raymx/pyproject.toml: pyproject.toml
  ~/raymx/README.md: README.md
  ~/raymx/LICENSE: LICENSE
  ~/raymx/raymx: raymx
  ~/raymx/examples: examples
rsync_exclude: ["**/.*", "**/*.pem", "**/*.key", "**/id_*", "**/runs"]

setup_commands:
  # MXNet's wheel needs the two libraries.
  - >-
    export DEBIAN_FRONTEND=noninteractive; as_root=$([ "$(id -u)" = 0 ] || echo sudo -E);
    $as_root apt-get update -qq && $as_root apt-get install -y -qq libgomp1 libquadmath0 python3-venv
  - python3 -m venv ~/raymx-env && ~/raymx-env/bin/pip install -q "$HOME/raymx[examples]"
  # Ray's later commands, `ray submit` among them, find their Python through .bashrc.
  - grep -q raymx-env ~/.bashrc || echo '. ~/raymx-env/bin/activate' >> ~/.bashrc

head_setup_commands:
  # This makes a running autoscaler see changed worker_ips, after `ray up --no-restart`.
  - ray get-worker-ips ~/ray_bootstrap_config.yaml

head_start_ray_commands:
  - ray stop
  # Ray carries the code, the data and each run's key, so it gets TLS. The certificates follow from the token.
  - &tls >-
    raymx certify ~/.ray/tls && (grep -q RAY_USE_TLS ~/.bashrc || echo 'export RAY_USE_TLS=1
    RAY_TLS_CA_CERT=~/.ray/tls/ca.pem RAY_TLS_SERVER_CERT=~/.ray/tls/node.pem RAY_TLS_SERVER_KEY=~/.ray/tls/node.key'
    >> ~/.bashrc)
  # RAY_enable_autoscaler_v2=0: under the local provider, Ray 2.61's default autoscaler stops launching workers.
  # RAY_health_check_*: Ray marks a lost node dead in about 5 s instead of 60, and so stops placing actors there.
  # raymx notices a loss by its own heartbeats either way. Raise these if nodes drop out under heavy load.
  - >-
    RAY_enable_autoscaler_v2=0
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=1000 RAY_health_check_failure_threshold=3
    ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
  # This starts the registry of submitted runs, so those that are unfinished go on after the head's reboot.
  - raymx list

worker_start_ray_commands:
  - ray stop
  - *tls
  - ray start --address=$RAY_HEAD_IP:6379
