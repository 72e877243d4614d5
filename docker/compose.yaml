name: gputensor

x-service: &service
  # Files that the container writes to the mounted folder belong to this user.
  user: "${HOST_UID:-1000}:${HOST_GID:-1000}"
  init: true
  stop_grace_period: 5m  # a run that is stopped saves first
  shm_size: 8gb  # MPI and NCCL pass data between ranks through shared memory
  environment: [HF_TOKEN]
  volumes:
    - ${WORKSPACE:-..}:/workspace
    - kernels:/cache/kernels
    - models:/cache/models

x-build: &build
  context: ..
  dockerfile: docker/Dockerfile
  args: [CUDA, EXTRAS]

x-gpus: &gpus
  resources:
    reservations:
      devices:
        - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  gpu:
    <<: *service
    build: { <<: *build, target: gpu }
    deploy: *gpus

  jupyter:
    <<: *service
    build: { <<: *build, target: jupyter }
    deploy: *gpus
    ports: ["127.0.0.1:8888:8888"]

  cpu:
    <<: *service
    build: { <<: *build, target: cpu }

volumes:
  kernels:
  models:
