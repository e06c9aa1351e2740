# daemonset: a cache on every node, which the node's containerd is set up to use.
# site: one mirror behind a Service.
mode: daemonset

image:
  repository: pullgate
  # Default: the chart's appVersion.
  tag: ""
  # Pins the image, as in sha256:…
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Endpoints, rewrites and upstream logins. A change is picked up without a restart.
registries:
  # The text of a registries.yaml: --set-file registries.yaml=FILE. It is text because Helm would sort the keys of
  # a map, and rewrites apply in order.
  yaml: ""
  # Files that it names by a relative path, such as {ca.pem: "-----BEGIN …"}.
  files: {}
  # Or a Secret with the key registries.yaml, and a key for each such file.
  existingSecret: ""

# Holds back tags that move, requires signatures, and limits users. A change is picked up without a restart.
# deny, signedBy and newTags: wait bind only where nodes have no fallback: see node.fallback.
policy:
  # The text of a policy.yaml: --set-file policy.yaml=FILE.
  yaml: ""
  # The keys and the trusted root that it names by a relative path, such as {cosign.pub: "-----BEGIN …"}.
  files: {}
  # Or a Secret with the key policy.yaml, and a key for each such file.
  existingSecret: ""

# Images that every pod keeps in its cache, new tags included. flags.sync-interval sets how often it looks.
sync:
  # The text of an ImageSet or a list: --set-file sync.yaml=FILE. The image has no helm, so charts need render: false.
  yaml: ""
  # Files that it names by a relative path.
  files: {}
  # Or a Secret with the key images.yaml.
  existingSecret: ""

# Upstream logins, from a Secret of type kubernetes.io/dockerconfigjson.
dockerConfig:
  existingSecret: ""

# The certificate to serve, from a Secret of type kubernetes.io/tls such as cert-manager keeps.
tls:
  existingSecret: ""

# The cap on each pod's cached bytes.
cacheSize: 20GiB

# Caches private images with each pod's own imagePullSecret, and serves them only to pods whose secret the registry
# accepts. The registry must be named in registries.yaml or in flags.allow.
privateImages:
  forwardCredentials: false
  # How long the registry's verdict on a secret is trusted.
  accessTtl: 1m
  # How long after it was last accepted a secret works while the registry is down.
  accessGrace: 7d

# Also downloads the layers that a node skips because it has them, so that any node can pull the whole image in an outage.
completeImages: false

# Whether `helm upgrade` first runs `pullgate check` on the new settings, and stops if they are broken.
checkOnUpgrade: true

# More flags of `pullgate serve`, such as {tag-ttl: 30s, no-default-endpoint: true, allow: [docker.io, quay.io]}.
# In daemonset mode min-free is 22% by default, so that the cache gives way before the kubelet deletes images.
flags: {}
# More variables, such as HTTPS_PROXY, as in a container's env.
extraEnv: []

# daemonset mode: nodes share their downloads if they are given a secret. Without one, each node pulls for itself.
peers:
  # At least 16 characters, as from `openssl rand -hex 32`. To rotate it, give two lines.
  secret: ""
  # Or a Secret with the key secret.
  existingSecret: ""

# daemonset mode.
node:
  # containerd, k3s or rke2: whose hosts.toml files to write. With none, as for CRI-O, you configure the runtime.
  runtime: containerd
  # containerd's config_path, if it is not the runtime's usual one.
  hostsDir: ""
  # The registries to send through pullgate. Default: all.
  mirrors: []
  # Whether containerd tries another node's pullgate when its own fails, as during a restart.
  standby: true
  # Whether containerd then goes to the registry itself, also for an image that the policy refuses.
  fallback: true
  port: 5050
  # Opens the port on the node's own address, and so to other machines, instead of on 127.0.0.1.
  expose: false
  # A directory of the node's, for this release's cache alone. At the first install it must be empty or missing.
  cacheDir: /var/lib/pullgate-node
  maxUnavailable: 1
  priorityClassName: system-node-critical
  tolerations:
    - operator: Exists
  uninstall:
    # Whether `helm uninstall` restores the nodes.
    enabled: true
    keepCache: false
    # It ends when no further node has finished for this long.
    wait: 40s

# site mode.
site:
  offline: false
  push: false
  # Requires a login.
  htpasswd:
    # Lines as `htpasswd -nB USER` prints them.
    users: ""
    # Or a Secret with the key htpasswd.
    existingSecret: ""
    # Requires it only for pushes, deletes and the status page.
    anonymousPull: false
  # Not used with a bucket. The claim outlives `helm uninstall`, as it may hold pushed and imported images.
  persistence:
    enabled: true
    size: 50Gi
    storageClass: ""
    existingClaim: ""
  # More than one needs a bucket.
  replicas: 1
  bucket:
    # s3://NAME[/PREFIX]
    url: ""
    # The bound on cached content in the bucket. Default: that of --bucket-size.
    size: ""
    # For a store other than Amazon's, such as https://s3.example.com.
    endpoint: ""
    region: ""
    # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    existingSecret: ""
    # Or web identity: the chart makes a service account with these, such as eks.amazonaws.com/role-arn.
    serviceAccountAnnotations: {}
  service:
    type: ClusterIP
    port: 5000
    # Default: one that Kubernetes picks.
    nodePort: 0
    annotations: {}
  ingress:
    enabled: false
    host: ""
    className: ""
    annotations: {}
    # A Secret of type kubernetes.io/tls, for the Ingress to end TLS with.
    tlsSecret: ""
  priorityClassName: ""
  tolerations: []

resources:
  requests:
    cpu: 50m
    memory: 64Mi
# Any user but root will do. In site mode, set all three IDs to null where the cluster assigns them.
podSecurityContext:
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
# An existing service account. Its token is not mounted.
serviceAccountName: ""
podLabels: {}
podAnnotations: {}
nodeSelector:
  kubernetes.io/os: linux
affinity: {}

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Admits only pullgate's own pods, and those in `from`.
networkPolicy:
  enabled: false
  # As in a NetworkPolicy's ingress rule.
  from: []
