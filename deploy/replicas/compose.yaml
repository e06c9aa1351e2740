# Two replicas over one S3 bucket, behind nginx at localhost:5000. docs/bucket.md explains it.
#
#   export PULLGATE_BUCKET=s3://images AWS_ENDPOINT_URL=https://s3.example.com
#   export AWS_ACCESS_KEY_ID=... AWS_SECRET_ACCESS_KEY=...
#   docker compose -f deploy/replicas/compose.yaml up --detach
x-replica: &replica
  image: pullgate:latest
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  environment:
    PULLGATE_BUCKET: ${PULLGATE_BUCKET:?name the bucket as s3://NAME}
    PULLGATE_BUCKET_SIZE: 100GiB
    PULLGATE_CACHE_SIZE: 20GiB
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?give the key for the bucket}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?give the key for the bucket}
    # Leave the endpoint unset for Amazon S3.
    AWS_ENDPOINT_URL: ${AWS_ENDPOINT_URL:-}
    AWS_ALLOW_HTTP: ${AWS_ALLOW_HTTP:-}
    AWS_REGION: ${AWS_REGION:-}
  # Only a cache, so it may go with the container.
  volumes:
    - /var/lib/registry
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Longer than the 25 s that pullgate gives running requests.
  stop_grace_period: 30s

services:
  replica-1: *replica
  replica-2: *replica
  balancer:
    image: nginx:stable-alpine
    restart: unless-stopped
    depends_on: [replica-1, replica-2]
    # Whoever reaches the port can pull and push. Drop "127.0.0.1:" to serve other machines.
    ports:
      - "127.0.0.1:5000:5000"
    volumes:
      - ./nginx.conf:/etc/nginx/conf.d/default.conf:ro
