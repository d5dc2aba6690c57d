# Ray's cluster launcher, on AWS: ray up cluster/launcher.yaml
# Set the image and the machine image, and write the two secrets to ~/modelyard.env, as docs/clusters.md describes.
cluster_name: modelyard
auth_mode: token  # `ray up` sends your ~/.ray/auth_token to every node
max_workers: 12
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: true  # a stopped machine keeps its disk, and with it the image and the models

auth:
  ssh_user: ubuntu

docker:
  image: YOUR-REGISTRY/modelyard:0.1.0  # built from cluster/Dockerfile
  container_name: modelyard
  run_options: ["--ulimit nofile=65536:65536", "--volume models:/models"]
  # NCCL carries a tensor-parallel model's sums through /dev/shm, which Ray's object store fills too.
  worker_run_options: ["--env NVIDIA_VISIBLE_DEVICES=all", "--ipc host", "--ulimit memlock=-1"]

file_mounts:
  ~/modelyard.env: ~/modelyard.env  # MODELYARD_API_KEY and HF_TOKEN

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the proxy and the ingress alone
    node_config: &machine
      InstanceType: m7i.xlarge
      ImageId: YOUR-AMI  # Ubuntu with Docker, NVIDIA's driver 580 or later, and its container toolkit
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  cpu:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 8}
    node_config: {<<: *machine, InstanceType: c7i.2xlarge}
  gpu:
    min_workers: 0
    max_workers: 9
    resources: {CPU: 8, GPU: 1, "accelerator_type:L40S": 1}
    node_config: {<<: *machine, InstanceType: g6e.2xlarge}
  four-gpus:
    min_workers: 0
    max_workers: 1
    resources: {CPU: 48, GPU: 4, "accelerator_type:L40S": 1}
    node_config: {<<: *machine, InstanceType: g6e.12xlarge}

# The image has everything. Left out, these two would install a nightly Ray.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/modelyard.env; set +a;
    ray start --head --port=6379 --metrics-export-port=8080 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/modelyard.env; set +a;
    ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080 --disable-usage-stats
