# A head without a GPU, and Debian or Ubuntu workers that each have one and NVIDIA's driver. No GPU has run this file.
# Edit the addresses and the login; then, from the checkout's top level:
#
#   ray up -y examples/clusters/gpu.yaml
#   ray exec examples/clusters/gpu.yaml 'raymx doctor ~/ray_bootstrap_config.yaml'
cluster_name: raymx-gpu
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  # This key is copied to the head, which sets up the workers. So make one for the cluster alone:
  #   ssh-keygen -t ed25519 -N '' -f ~/.ssh/raymx_cluster && ssh-copy-id -i ~/.ssh/raymx_cluster ubuntu@HOST
  ssh_private_key: ~/.ssh/raymx_cluster

# Every node gets these, so name nothing that holds a secret.
file_mounts:
  ~/raymx/pyproject.toml: pyproject.toml
  ~/raymx/README.md: README.md
  ~/raymx/LICENSE: LICENSE
  ~/raymx/raymx: raymx
  ~/raymx/examples: examples
rsync_exclude: ["**/.*", "**/*.pem", "**/*.key", "**/id_*", "**/runs"]

setup_commands:
  - >-
    export DEBIAN_FRONTEND=noninteractive; as_root=$([ "$(id -u)" = 0 ] || echo sudo -E);
    $as_root apt-get update -qq && $as_root apt-get install -y -qq libgomp1 libquadmath0 python3-venv
  - python3 -m venv ~/raymx-env && ~/raymx-env/bin/pip install -q "$HOME/raymx[examples]"
  - grep -q raymx-env ~/.bashrc || echo '. ~/raymx-env/bin/activate' >> ~/.bashrc

# The CUDA build does not import without a GPU's driver, so the head keeps the CPU build.
worker_setup_commands:
  # It links to all of these, and bundles none.
  - >-
    ~/raymx-env/bin/pip install -q 'nvidia-cudnn-cu11<9' nvidia-nccl-cu11 nvidia-cuda-runtime-cu11
    nvidia-cuda-nvrtc-cu11 nvidia-cublas-cu11 nvidia-cufft-cu11 nvidia-curand-cu11 nvidia-cusolver-cu11
    nvidia-cusparse-cu11 nvidia-nvtx-cu11
  # Last, because it owns the same files as the CPU build, which installing raymx brings.
  - ~/raymx-env/bin/pip install -q --force-reinstall --no-deps mxnet-cu117==1.9.1

head_start_ray_commands:
  - ray stop
  # Ray carries the code, the data and each run's key, so it gets TLS. The certificates follow from the token.
  - &tls >-
    raymx certify ~/.ray/tls && (grep -q RAY_USE_TLS ~/.bashrc || echo 'export RAY_USE_TLS=1
    RAY_TLS_CA_CERT=~/.ray/tls/ca.pem RAY_TLS_SERVER_CERT=~/.ray/tls/node.pem RAY_TLS_SERVER_KEY=~/.ray/tls/node.key'
    >> ~/.bashrc)
  # cluster.yaml explains these variables.
  - >-
    RAY_enable_autoscaler_v2=0
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=1000 RAY_health_check_failure_threshold=3
    ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
  - raymx list # Submitted runs that are unfinished go on after the head's reboot.

worker_start_ray_commands:
  - ray stop
  - *tls
  - >-
    LD_LIBRARY_PATH=$(ls -d ~/raymx-env/lib/*/site-packages/nvidia/*/lib | paste -sd:)
    ray start --address=$RAY_HEAD_IP:6379
