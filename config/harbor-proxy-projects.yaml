# One Harbor proxy-cache project for each upstream registry.
mirrors:
  # alpine is asked for as dockerhub/library/alpine.
  docker.io:
    endpoint:
      - https://harbor.example.com/v2/dockerhub

  # A rewrite does the same as a path.
  quay.io:
    endpoint:
      - https://harbor.example.com
    rewrite:
      "^(.*)$": "quay/$1"

configs:
  harbor.example.com:
    auth:
      # Nothing in a login is expanded, so the $ stays.
      username: 'robot$puller'
      password: 'replace-me'
