# Start it with `docker compose up --detach`, and add workers with `--scale worker-DOMAIN=3`.

x-skillq: &skillq
  build: .
  environment: &environment
    SKILLQ_URL: redis://:${REDIS_PASSWORD:?run scripts/compose-env first}@redis:6379/0
    SKILLQ_FILES_URL: ${SKILLQ_FILES_URL:-/files}
    SKILLQ_LOG_FORMAT: json
  volumes:
    - ${SKILLQ_PROJECT:-.}:/project:ro # skillq.toml, skills and modules
    - files:/files
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  init: true
  depends_on:
    redis:
      condition: service_healthy

x-worker: &worker
  <<: *skillq
  restart: unless-stopped
  stop_grace_period: 35s # The drain time, and then time to requeue jobs.
  mem_limit: ${WORKER_MEMORY:-4g}
  pids_limit: 4096
  healthcheck:
    test: [CMD, skillq, health, --live]
    interval: 15s
    start_period: 60s
  security_opt:
    - no-new-privileges:true
    - seccomp=./docker/seccomp.json
    - apparmor=unconfined # Docker's own profile forbids every mount, even in a user namespace.

services:
  redis:
    image: redis:8-alpine
    user: redis
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?run scripts/compose-env first}
      - --appendonly
      - "yes"
      - --appendfsync
      - everysec
      - --maxmemory
      - ${REDIS_MEMORY:-2gb}
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run scripts/compose-env first}
    healthcheck:
      test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
      interval: 2s
      retries: 60
    volumes:
      - redis:/data
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  publish:
    <<: *skillq
    command: [publish]

  worker-default:
    <<: *worker
    command: [worker, --domain, default, --concurrency, "2"]

  worker-code:
    <<: *worker
    command: [worker, --domain, code, --concurrency, "2"]

  worker-data:
    <<: *worker
    command: [worker, --domain, data, --concurrency, "2"]

  worker-web:
    <<: *worker
    command: [worker, --domain, web, --concurrency, "4"]

  serve:
    <<: *skillq
    command: [serve, --address, 0.0.0.0, --port, "8700"]
    ports: ["127.0.0.1:8700:8700"] # Put a proxy with TLS in front, for other machines.
    restart: unless-stopped

  flower:
    <<: *skillq
    command: [flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?run scripts/compose-env first}
    ports: ["127.0.0.1:5555:5555"]
    restart: unless-stopped

  # docker compose run --rm cli run python.run -p code=6*7
  cli:
    <<: *skillq
    profiles: [tools]

volumes:
  redis:
  files:
