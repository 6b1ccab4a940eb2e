# One GPU host. See docs/containers.md.
name: warmline

services:
  engine:
    build: {context: ., dockerfile: Dockerfile.gpu}
    command:
      - ${MODEL:-Qwen/Qwen3-4B-Instruct-2507}
      - --shutdown-timeout=120
      - --kv-offloading-size=${KV_OFFLOADING_SIZE:-auto}
      - --kv-dir=${KV_DIR:-}
      - --kv-dir-gib=${KV_DIR_GIB:-256}
    environment: [HF_TOKEN, TZ]
    # It checks no key, so it publishes no port.
    volumes: [models:/models]
    # A ceiling, which takes no memory. The RAM tier lives here, and is sized from what the host has spare.
    shm_size: 2048gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 150s

  gateway:
    build: .
    command: [gateway, --discover, "dns://engine:8000"]
    environment:
      - WARMLINE_KEYS=${WARMLINE_KEYS:?give at least one TENANT:KEY or TENANT:KEY:admin}
      - WARMLINE_DRAIN_S=120
      - HF_TOKEN
    ports: ["${LISTEN:-127.0.0.1:8000}:8000"]
    volumes: [data:/data]
    # So that it is stopped first, while the engine still finishes its calls.
    depends_on: [engine]
    healthcheck:
      test: [CMD, python, -P, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
      interval: 10s
      start_period: 30m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    restart: unless-stopped
    stop_grace_period: 140s

volumes:
  models:
  data:
