{{- /* Mistakes that span several values, which the schema could refuse but not explain. */ -}}
{{- with .Values }}

{{- range $name, $both := dict
  "registries.yaml and registries.existingSecret" (and .registries.yaml .registries.existingSecret)
  "policy.yaml and policy.existingSecret" (and (.policy).yaml (.policy).existingSecret)
  "sync.yaml and sync.existingSecret" (and (.sync).yaml (.sync).existingSecret)
  "peers.secret and peers.existingSecret" (and .peers.secret .peers.existingSecret)
  "site.htpasswd.users and site.htpasswd.existingSecret" (and .site.htpasswd.users .site.htpasswd.existingSecret)
  "serviceAccountName and site.bucket.serviceAccountAnnotations" (and .serviceAccountName .site.bucket.serviceAccountAnnotations)
  "site.bucket.url and site.persistence.existingClaim" (and .site.bucket.url .site.persistence.existingClaim) }}
{{- if $both }}{{ fail (printf "set only one of %s" $name) }}{{ end }}
{{- end }}

{{- $login := or .site.htpasswd.users .site.htpasswd.existingSecret }}
{{- $site := eq .mode "site" }}
{{- $bucket := omit .site.bucket "url" | values | compact }}
{{- range $need := list
  (list "registries.files needs registries.yaml" .registries.files .registries.yaml)
  (list "policy.files needs policy.yaml" (.policy).files (.policy).yaml)
  (list "sync.files needs sync.yaml" (.sync).files (.sync).yaml)
  (list "sync needs site.offline=false" (or (.sync).yaml (.sync).existingSecret) (not .site.offline))
  (list "peers needs mode=daemonset; replicas share a bucket instead" (values .peers | compact) (not $site))
  (list "site.push needs mode=site: the DaemonSet is read-only" .site.push $site)
  (list "site.offline needs mode=site" .site.offline $site)
  (list "site.htpasswd needs mode=site" $login $site)
  (list "site.bucket needs mode=site" .site.bucket.url $site)
  (list "site.ingress needs mode=site" .site.ingress.enabled $site)
  (list "site.ingress needs site.ingress.host" .site.ingress.enabled .site.ingress.host)
  (list "site.htpasswd.anonymousPull needs site.htpasswd.users or existingSecret" .site.htpasswd.anonymousPull $login)
  (list "site.bucket needs site.bucket.url" $bucket .site.bucket.url)
  (list "site.replicas above 1 needs site.bucket.url, which holds what they share" (gt (int .site.replicas) 1) .site.bucket.url)
  (list "site.service.nodePort needs the type NodePort or LoadBalancer" .site.service.nodePort (ne .site.service.type "ClusterIP"))
  (list "privateImages.forwardCredentials needs node.expose=false: passwords would come from other machines in plain HTTP" (and (not $site) (.privateImages).forwardCredentials) (not .node.expose))
  (list "mode=daemonset needs podSecurityContext.runAsUser, to give it the cache" (not $site) (.podSecurityContext).runAsUser) }}
{{- if and (index $need 1) (not (last $need)) }}{{ fail (first $need) }}{{ end }}
{{- end }}

{{- range .peers.secret | default "" | splitList "\n" }}
{{- if and (trim .) (lt (len (trim .)) 16) }}{{ fail "each line of peers.secret needs at least 16 characters" }}{{ end }}
{{- end }}

{{- $standby := and (not $site) .node.standby (ne .node.runtime "none") }}
{{- if and .networkPolicy.enabled $standby (not (contains "\"ipBlock\"" (toJson .networkPolicy.from))) }}
{{- fail "networkPolicy would drop containerd's requests to other nodes: add the nodes' addresses to networkPolicy.from as an ipBlock, or set node.standby=false" }}
{{- end }}

{{- end }}
