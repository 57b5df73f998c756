# Run docker/make-env once, and then: docker compose -f docker/compose.yaml up
name: cortex

x-cortex: &cortex
  image: cortex-worker
  pull_policy: build
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      PIP_PACKAGES: ${PIP_PACKAGES:-}
      APT_PACKAGES: ${APT_PACKAGES:-}
  volumes: ["${AGENT:-../examples/store-reports}:/agent:ro"]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-environment: &environment
  CORTEX_DATABASE_URL: postgresql://cortex:${POSTGRES_PASSWORD:?run docker/make-env}@postgres:5432/cortex
  CORTEX_REDIS_URL: redis://:${REDIS_PASSWORD:?run docker/make-env}@redis:6379/0
  CORTEX_WEBHOOK_SECRET: ${CORTEX_WEBHOOK_SECRET:?run docker/make-env}
  CORTEX_ENCRYPTION_KEY: ${CORTEX_ENCRYPTION_KEY:-}

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 5s
  retries: 12
  start_period: 60s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: cortex
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run docker/make-env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      <<: *healthcheck
      # Check over TCP, because the temporary server that initializes the database listens only on a Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=cortex]

  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD:?run docker/make-env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run docker/make-env}
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      <<: *healthcheck
      test: [CMD, redis-cli, -e, ping]

  migrate:
    <<: *cortex
    command: [migrate]
    environment: *environment
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *cortex
    command: [api, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *environment
      CORTEX_API_TOKENS: ${CORTEX_API_TOKEN:?run docker/make-env}:read,write
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/v1/ready')"]

  worker:
    <<: *cortex
    command: [worker, --grace, "60", --probe-port, "8081"]
    environment: *environment
    # API keys for models and tools.
    env_file: [{path: worker.env, required: false}]
    stop_grace_period: 80s
    deploy:
      replicas: ${WORKERS:-2}
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8081/')"]

  flower:
    <<: *cortex
    command: [flower, --host, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      FLOWER_BASIC_AUTH: ${FLOWER_BASIC_AUTH:?run docker/make-env}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5555/healthcheck')"]

volumes:
  postgres:
  redis:
