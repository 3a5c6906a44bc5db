# The service, a Ray head, one worker and PostgreSQL on one machine. docs/deployment.md says how to start it.
name: tiercel

x-tiercel: &tiercel
  image: tiercel:cpu
  build: {context: .., dockerfile: docker/cpu.Dockerfile}
  init: true
  restart: unless-stopped
  shm_size: 1gb
  volumes:
    - shared:/tiercel
    - ${DATA:?name the folder that holds your corpora}:/data:ro

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set a random token for Ray}

services:
  service:
    <<: *tiercel
    command: [tiercel, serve, --host, 0.0.0.0]
    environment:
      <<: *ray-token
      TIERCEL_TOKEN: ${TIERCEL_TOKEN:?set the administrator's token}
      HF_TOKEN:  # passed on if it is set
      TIERCEL_DATA_ROOTS: /data
      TIERCEL_RAY_ADDRESS: http://head:8265
      TIERCEL_DATABASE_URL: postgresql://tiercel@postgres/tiercel
      PGPASSWORD: ${POSTGRES_PASSWORD:?set a random password}
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      postgres: {condition: service_healthy}

  head:
    <<: *tiercel
    command: [ray, start, --block, --head, --num-cpus=0, --dashboard-host=0.0.0.0, --object-store-memory=268435456]
    environment:
      <<: *ray-token
      HF_TOKEN:

  worker:
    <<: *tiercel
    command: [ray, start, --block, "--address=head:6379", --object-store-memory=268435456]
    environment: *ray-token
    depends_on: [head]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tiercel
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a random password}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tiercel]
      interval: 2s
      retries: 30
    volumes: ["postgres:/var/lib/postgresql/data"]

volumes:
  shared:
  postgres:
