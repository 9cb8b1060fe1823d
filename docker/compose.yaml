# A Ray head and its workers, for extraction. No port is published. See docs/guides/installing.md.
name: captioner

x-node: &node
  image: captioner:cpu
  pull_policy: never
  user: ${CAPTIONER_USER:?set it to your UID:GID, so that the files made are yours}
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random secret}
  volumes:
    - ${CAPTIONER_DATA:?set it to the absolute path of the folder with your images}:/data
    - weights:/home/captioner/.cache
  entrypoint: [ray, start, --block, --node-manager-port=6380, --object-store-memory=104857600]
  init: true
  shm_size: 256mb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, bash, -c, "</dev/tcp/$$HOSTNAME/6380"]
    interval: 5s
    start_period: 2m

services:
  head:
    <<: *node
    command: [--head, --port=6379, --num-cpus=0, --num-gpus=0, --include-dashboard=false]

  worker:
    <<: *node
    command: ["--address=head:6379", "--num-cpus=${CAPTIONER_WORKER_CPUS:-2}"]
    restart: on-failure
    deploy:
      replicas: 2
    depends_on:
      head:
        condition: service_healthy

volumes:
  weights:
