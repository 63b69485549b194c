# A file for Ray's cluster launcher: a head, and one machine with four GPUs for two learners and the actors.
# Before the first `launch`:
#   1. Install duelcap's extra `aws`, and build its wheel: pip wheel --no-deps --wheel-dir ~/duelcap-wheels CLONE
#   2. Set your region, and the id of your EFS file system, whose security group must allow access from the nodes.
#   3. Set ImageId to an AMI with Docker and NVIDIA driver 580 or later. `launch` prints the command that looks one up.

cluster_name: duelcap
max_workers: 1

metadata:           # duelcap's settings
  runs: /mnt/shared/runs
  actors: 4
  learners: 2
  learner_cpus: 8
  learner_gpus: 1
  actor_cpus: 4
  actor_gpus: 0.33  # four actors and the validator share two GPUs
  curves_port: 8266

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  # torch's wheel includes its CUDA 13 libraries. The image's CUDA 13.0 is the version that driver 580 reports.
  image: rayproject/ray:2.61.0-py314-cu130
  container_name: duelcap
  run_options: ["--volume=/mnt/shared:/mnt/shared", "--ulimit=nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # keeps learners and actors off the head
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &image ami-YOUR-ID
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]

# Corpora and runs are stored on a file system that every node mounts at the same path.
initialization_commands:
  - sudo apt-get update && sudo apt-get install -y nfs-common
  - sudo mkdir -p /mnt/shared
  - mountpoint -q /mnt/shared || sudo mount -t nfs4 fs-YOUR-ID.efs.us-west-2.amazonaws.com:/ /mnt/shared
  - sudo install -d -o 1000 /mnt/shared/runs

# `launch` uploads the code each time; the wheel is installed once, for its dependencies.
file_mounts:
  /tmp/wheels: ~/duelcap-wheels
setup_commands:
  - pip install /tmp/wheels/duelcap-*.whl 'torch==2.16.*'
