# An on-demand head and up to eight spot workers. Checked against Ray's schema only: it has not been run on AWS.
# From the checkout's top level:
#
#   ray up -y examples/clusters/aws.yaml
#   raymx submit --cluster examples/clusters/aws.yaml examples/clusters/train.py s3://YOUR-BUCKET/digits
cluster_name: raymx
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu # Name no key of your own: it would be copied to the head. Ray makes one for the cluster.

head_node_type: head
available_node_types:
  # The driver holds the snapshots and writes the checkpoints, so it must not be preempted. Ray's default role for the
  # head may use S3; the workers need no access to it.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Canonical's Ubuntu Server 24.04 in us-west-2, whose Python is 3.12. For another region, or a newer build:
      #   aws ssm get-parameter --region REGION \
      #     --name /aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      ImageId: &image ami-075686beab831bb7f
      BlockDeviceMappings: &disk # The image's own 8 GiB fill up with the packages and Ray's logs.
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 50}}
  # One kind of CPU for all workers: the same bits are promised only then.
  spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4}
    node_config:
      InstanceType: c6i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      InstanceMarketOptions:
        MarketType: spot

# Every node gets these, so name nothing that holds a secret.
file_mounts:
  ~/raymx/pyproject.toml: pyproject.toml
  ~/raymx/README.md: README.md
  ~/raymx/LICENSE: LICENSE
  ~/raymx/raymx: raymx
  ~/raymx/examples: examples
rsync_exclude: ["**/.*", "**/*.pem", "**/*.key", "**/id_*", "**/runs"]

setup_commands:
  - sudo apt-get update -qq && sudo apt-get install -y -qq libgomp1 libquadmath0 python3-venv
  - python3 -m venv ~/raymx-env && ~/raymx-env/bin/pip install -q "$HOME/raymx[examples,s3]" boto3
  - grep -q raymx-env ~/.bashrc || echo '. ~/raymx-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Ray carries the code, the data and each run's key, so it gets TLS. The certificates follow from the token.
  - &tls >-
    raymx certify ~/.ray/tls && (grep -q RAY_USE_TLS ~/.bashrc || echo 'export RAY_USE_TLS=1
    RAY_TLS_CA_CERT=~/.ray/tls/ca.pem RAY_TLS_SERVER_CERT=~/.ray/tls/node.pem RAY_TLS_SERVER_KEY=~/.ray/tls/node.key'
    >> ~/.bashrc)
  - ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
  - raymx list # Submitted runs that are unfinished go on after the head's reboot.

worker_start_ray_commands:
  - ray stop
  - *tls
  - ray start --address=$RAY_HEAD_IP:6379
