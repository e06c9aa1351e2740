# Pull from Docker Hub with an account, for its higher rate limit.
#
# Everyone who can reach pullgate can then pull what the account can, so use an
# access token that reads public repositories only.
mirrors:
  docker.io:
    endpoint:
      - https://registry-1.docker.io

configs:
  registry-1.docker.io:
    auth:
      username: my-account
      # Single quotes keep characters such as # and ! in a password.
      password: 'replace-with-an-access-token'
