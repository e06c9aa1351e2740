# A cache of every public registry, and a registry to push to, at localhost:5000:
#
#   docker compose -f deploy/compose.yaml up --detach
#   docker pull localhost:5000/library/alpine
services:
  pullgate:
    image: pullgate:latest
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    # Whoever reaches the port can pull and push. Drop "127.0.0.1:" to serve other machines.
    ports:
      - "127.0.0.1:5000:5000"
    environment:
      PULLGATE_CACHE_SIZE: 20GiB
    volumes:
      - pullgate-data:/var/lib/registry
      # For mirrors, rewrites and upstream logins:
      # - ./registries.yaml:/etc/pullgate/registries.yaml:ro
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than the 25 s that pullgate gives running requests.
    stop_grace_period: 30s

volumes:
  pullgate-data:
