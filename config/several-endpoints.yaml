# Endpoints are tried in order. The registry itself comes last, with the
# original name, unless pullgate runs with --no-default-endpoint.
mirrors:
  docker.io:
    endpoint:
      - https://mirror-a.example.com
      - http://mirror-b.example.com:5000

  # Listing a registry allows it to be at a private address.
  registry.corp.example.com:

  # Every registry without an entry of its own. Entries do not merge.
  "*":
    endpoint:
      - https://mirror-a.example.com

# For a mirror that wants a client certificate:
# configs:
#   mirror-a.example.com:
#     tls:
#       ca_file: /etc/pullgate/ca.pem
#       cert_file: /etc/pullgate/client.pem
#       key_file: /etc/pullgate/client.key
