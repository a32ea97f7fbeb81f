# A Ray cluster on AWS: a CPU head that runs the driver and MLflow, and spot GPU workers from zero.
# Checked offline and never launched. docs/cluster.md has the steps; run them from the top of the checkout.
#
# Replace the two FILL_IN values below. `msdf cluster check cluster.yaml` lists those that are left.
cluster_name: msdf
auth_mode: token  # `ray up` copies this machine's ~/.ray/auth_token to the nodes, making one if there is none
max_workers: 8
upscaling_speed: 8  # ask for all the nodes at once
idle_timeout_minutes: 10  # a node looks idle while a trainer is starting or being replaced

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: true  # `ray down` stops the head and keeps its disk; `ray up` starts it again

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge  # it also tokenizes the data and scores the winner on test
      # Ubuntu with an NVIDIA driver of 580 or later. Ray's default image is too old for this torch.
      ImageId: &image FILL_IN_AMI_ID
      # SSH from your address, and anything from the group itself. Ray's default group opens SSH to the world.
      SecurityGroupIds: &groups [FILL_IN_SECURITY_GROUP_ID]
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          # Holds ~/msdf: the studies and MLflow's store. It outlives even a terminated head.
          Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}  # keep in step with InstanceType
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}

# Nodes get msdf's dependencies only. msdf itself comes with each job (jobs/runtime_env.yaml).
file_mounts:
  ~/setup/pyproject.toml: pyproject.toml
  ~/setup/constraints.txt: constraints.txt

setup_commands:
  # Ray needs the very same Python on every node, and one version of uv always picks the same one.
  - curl -LsSf https://astral.sh/uv/0.13.8/install.sh | sh
  - test -d ~/venv || ~/.local/bin/uv venv --python 3.11 --managed-python ~/venv
  # boto3 is for the autoscaler.
  - >-
    ~/.local/bin/uv pip install --python ~/venv --compile-bytecode
    --requirement ~/setup/pyproject.toml --constraint ~/setup/constraints.txt boto3
  - grep -qxF 'source ~/venv/bin/activate' ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc

head_setup_commands:
  - mkdir -p ~/msdf/mlflow

head_start_ray_commands:
  # On loopback: MLflow has no login, and only the driver, here on the head, talks to it.
  - >-
    systemctl is-active --quiet msdf-mlflow ||
    sudo systemd-run --unit=msdf-mlflow --collect --uid=$USER --property=Restart=always
    --working-directory=$HOME/msdf/mlflow
    --setenv=MLFLOW_DISABLE_TELEMETRY=true --setenv=MLFLOW_MODEL_CATALOG_URI=
    --setenv=MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
    $HOME/venv/bin/mlflow server --host 127.0.0.1 --port 5000 --workers 2
    --backend-store-uri sqlite:///$HOME/msdf/mlflow/mlflow.db --artifacts-destination $HOME/msdf/mlflow/artifacts
  - ray stop
  # Jobs inherit the environment that Ray is started in.
  - >-
    ulimit -n 65536;
    MLFLOW_TRACKING_URI=http://127.0.0.1:5000 MSDF_HOME=$HOME/msdf RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=$HOME/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
