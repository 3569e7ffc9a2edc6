# Two replicas on GPUs 0 and 1, behind a cache-aware router on port 8000. See docs/deployment.md.
name: fmha-serve

x-image: &image
  image: fmha-serve
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *image
  command:
    [serve, &model "${MODEL:-Qwen/Qwen3-8B}", --config=/etc/fmha-serve/serve.yaml, --kernel_dir=/kernels,
     --device=cuda, --host=0.0.0.0]
  environment:
    FMHA_SERVE_API_KEY: ${FMHA_SERVE_API_KEY:?Set the key that clients send}
    HF_HUB_OFFLINE: "1"
  volumes: ["models:/models:ro", "kernels:/kernels:ro", &config "./serve.yaml:/etc/fmha-serve/serve.yaml:ro"]
  depends_on:
    warm: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
    interval: 5s
    timeout: 3s
    start_period: 10m
  restart: unless-stopped
  stop_grace_period: 60s

services:
  download:
    <<: *image
    entrypoint: [hf]
    command: [download, *model]
    environment: [HF_TOKEN]
    volumes: ["models:/models"]

  warm:
    <<: *image
    command: [warm, *model, --config=/etc/fmha-serve/serve.yaml, --kernel_dir=/kernels, --device=cuda]
    environment: {HF_HUB_OFFLINE: "1"}
    volumes: ["models:/models:ro", "kernels:/kernels", *config]
    depends_on:
      download: {condition: service_completed_successfully}
    gpus: [{driver: nvidia, device_ids: ["0"]}]

  replica-0:
    <<: *replica
    gpus: [{driver: nvidia, device_ids: ["0"]}]

  replica-1:
    <<: *replica
    gpus: [{driver: nvidia, device_ids: ["1"]}]

  router:
    <<: *image
    image: fmha-serve-router
    command:
      - --api-key=${FMHA_SERVE_API_KEY}
      - --control-plane-api-keys=admin:admin:admin:${ROUTER_ADMIN_KEY:?Set the key that manages the router}
      - --worker-urls
      - http://replica-0:8000
      - http://replica-1:8000
    ports: ["127.0.0.1:8000:30000"]
    depends_on:
      replica-0: {condition: service_healthy}
      replica-1: {condition: service_healthy}
    restart: unless-stopped
    stop_grace_period: 60s

volumes:
  models:
  kernels:
