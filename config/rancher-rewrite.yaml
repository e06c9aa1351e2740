# Rancher's images are kept in a company registry under docker-internal/rancher/.
mirrors:
  # Pods that name rancher/pause, which means Docker Hub.
  docker.io:
    endpoint:
      - https://artifactory.example.com
    rewrite:
      "^rancher/(.*)": "docker-internal/rancher/$1"

  # Pods that name artifactory.example.com/rancher/pause, as they do with RKE2's
  # system-default-registry. containerd ignores a rewrite on a registry's own
  # endpoint; pullgate applies it.
  artifactory.example.com:
    endpoint:
      - https://artifactory.example.com
    rewrite:
      "^rancher/(.*)": "docker-internal/rancher/$1"

configs:
  artifactory.example.com:
    auth:
      username: puller
      password: 'replace-me'
