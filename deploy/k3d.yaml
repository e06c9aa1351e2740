# A k3d cluster with pullgate as its local registry, registry.localhost:5001, and as the mirror of every other:
#
#   k3d cluster create --config deploy/k3d.yaml
#
# Build the image first; docs/k3d.md has the steps.
apiVersion: k3d.io/v1alpha5
kind: Simple
registries:
  create:
    name: registry.localhost
    host: 127.0.0.1
    hostPort: "5001"
    image: pullgate:latest
    volumes:
      # A named volume, so that the cache and pushed images outlive the cluster.
      - pullgate-data:/var/lib/registry
      # For rewrites and upstream logins (registries.yaml) and flags (env):
      # - ${PWD}/pullgate:/etc/pullgate:ro
      # To run builds without a push. The socket is root on the host; docs/k3d.md has the other steps.
      # - /var/run/docker.sock:/var/run/docker.sock
  config: |
    mirrors:
      "*":
        endpoint:
          - "http://registry.localhost:5000"
