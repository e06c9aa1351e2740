apiVersion: v2
name: pullgate
description: A pull-through OCI registry proxy, as a cache on every node or as one mirror for a site
type: application
version: 0.1.0
appVersion: 0.1.0
keywords: [oci, registry, mirror, cache]
annotations:
  artifacthub.io/license: Apache-2.0
