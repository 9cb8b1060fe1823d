# On top of compose.yaml: one worker node that has all of this machine's GPUs.
services:
  head:
    image: captioner:cuda
  worker:
    image: captioner:cuda
    deploy:
      replicas: 1
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
