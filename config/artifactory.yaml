# Artifactory's remote repositories, in both ways that it can be addressed.
# An endpoint's path replaces /v2, so write the /v2 where it belongs.
mirrors:
  # The repository key after /v2.
  docker.io:
    endpoint:
      - https://artifactory.example.com/v2/docker-remote

  # Artifactory's own API path, which comes before /v2.
  ghcr.io:
    endpoint:
      - https://artifactory.example.com/artifactory/api/docker/ghcr-remote/v2

configs:
  # Keyed by the endpoint's host, not by the registry that it mirrors.
  artifactory.example.com:
    auth:
      username: puller
      password: 'replace-me'
    # For a company CA. A relative path starts at this file's directory.
    # tls:
    #   ca_file: company-ca.pem
