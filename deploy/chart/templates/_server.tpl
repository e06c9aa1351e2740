{{/* The Secrets to mount, as a map from directories under /etc/pullgate to their names. */}}
{{- define "pullgate.secrets" -}}
{{- $name := include "pullgate.name" . }}
{{- with .Values }}
{{- $all := dict
  "registries" (.registries.existingSecret | default (and .registries.yaml (printf "%s-registries" $name)))
  "policy" ((.policy).existingSecret | default (and (.policy).yaml (printf "%s-policy" $name)))
  "sync" ((.sync).existingSecret | default (and (.sync).yaml (printf "%s-sync" $name)))
  "peers" (.peers.existingSecret | default (and .peers.secret (printf "%s-peers" $name)))
  "users" (.site.htpasswd.existingSecret | default (and .site.htpasswd.users (printf "%s-users" $name)))
  "docker" .dockerConfig.existingSecret
  "tls" .tls.existingSecret }}
{{- range $directory, $secret := $all }}
{{- if not $secret }}{{ $_ := unset $all $directory }}{{ end }}
{{- end }}
{{- toJson $all }}
{{- end }}
{{- end }}

{{/* The flags of serve, as variables, which the commands that `kubectl exec` runs get too. */}}
{{- define "pullgate.flags" -}}
{{- $name := include "pullgate.name" . }}
{{- $secrets := include "pullgate.secrets" . | fromJson }}
{{- $flags := .Values.flags | default dict | deepCopy | merge (dict "listen" ":5000" "cache-size" .Values.cacheSize) }}
{{- if $secrets.registries }}
{{- $_ := set $flags "registries" "/etc/pullgate/registries/registries.yaml" }}
{{- end }}
{{- if $secrets.policy }}
{{- $_ := set $flags "policy" "/etc/pullgate/policy/policy.yaml" }}
{{- end }}
{{- if $secrets.sync }}
{{- $_ := set $flags "sync" "/etc/pullgate/sync/images.yaml" }}
{{- end }}
{{- if $secrets.docker }}
{{- $_ := set $flags "docker-config" "/etc/pullgate/docker/.dockerconfigjson" }}
{{- end }}
{{- if $secrets.tls }}
{{- $_ := merge $flags (dict "tls-cert" "/etc/pullgate/tls/tls.crt" "tls-key" "/etc/pullgate/tls/tls.key") }}
{{- end }}
{{- if $secrets.peers }}
{{- $_ := merge $flags (dict "peer" (printf "%s-peers" $name) "advertise" "$(POD_IP)") }}
{{- $_ := set $flags "peer-secret-file" "/etc/pullgate/peers/secret" }}
{{- end }}
{{- if $secrets.users }}
{{- $_ := set $flags "htpasswd" "/etc/pullgate/users/htpasswd" }}
{{- $_ := set $flags "anonymous-pull" .Values.site.htpasswd.anonymousPull }}
{{- end }}
{{- $_ := set $flags "read-only" (not .Values.site.push) }}
{{- $_ := set $flags "complete-images" .Values.completeImages }}
{{- with .Values.privateImages }}
{{- if .forwardCredentials }}
{{- $_ := merge $flags (dict "forward-credentials" true "access-ttl" .accessTtl "access-grace" .accessGrace) }}
{{- $_ := set $flags "node-local-listen" (and (eq $.Values.mode "daemonset") ":5001") }}
{{- end }}
{{- end }}
{{- /* The kubelet deletes images when 15% is free, until 20% is. */}}
{{- if and (eq .Values.mode "daemonset") (not (hasKey $flags "min-free")) }}
{{- $_ := set $flags "min-free" "22%" }}
{{- end }}
{{- if eq .Values.mode "site" }}
{{- with .Values.site }}
{{- $service := printf "%s.%s" $name $.Release.Namespace }}
{{- $aliases := list $name $service (printf "%s.svc" $service) (printf "%s.svc.cluster.local" $service) }}
{{- $aliases = concat $aliases (list (and .ingress.enabled .ingress.host)) ($flags.alias | default list) }}
{{- $_ := set $flags "alias" (compact $aliases) }}
{{- $_ := merge $flags (dict "offline" .offline "bucket" .bucket.url "bucket-size" .bucket.size) }}
{{- $_ := set $flags "allow-push" (and .offline .push (not $secrets.users)) }}
{{- end }}
{{- end }}
{{- range $flag, $value := $flags }}
{{- if or $value (kindIs "float64" $value) (kindIs "int64" $value) }}
- name: PULLGATE_{{ $flag | replace "-" "_" | upper }}
  {{- if kindIs "slice" $value }}
  value: {{ join "," $value | quote }}
  {{- else }}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* What every container of the chart has in common. Takes the root and the container's name. */}}
{{- define "pullgate.container" -}}
name: {{ last . }}
image: {{ include "pullgate.image" (first .) | quote }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{- (first .).Values.resources | default dict | toYaml | nindent 2 }}
{{- end }}

{{- define "pullgate.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* What every pod of the chart has in common. */}}
{{- define "pullgate.pod" -}}
{{- $mode := eq .Values.mode "site" | ternary .Values.site .Values.node -}}
automountServiceAccountToken: false
{{- $account := and .Values.site.bucket.serviceAccountAnnotations (include "pullgate.name" .) }}
{{- $fields := dict
  "serviceAccountName" ($account | default .Values.serviceAccountName)
  "securityContext" .Values.podSecurityContext
  "imagePullSecrets" .Values.imagePullSecrets
  "nodeSelector" .Values.nodeSelector
  "priorityClassName" $mode.priorityClassName
  "tolerations" $mode.tolerations }}
{{- range $field, $value := $fields }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "pullgate.jobPod" -}}
{{- /*
A toleration of everything would let it be placed on a dead node, so that is narrowed to NoSchedule. A dead
node has a NoExecute taint too, which Kubernetes would add a toleration for if there were none with its key.
*/}}
{{- $pod := include "pullgate.pod" . | fromYaml }}
{{- $tolerations := list }}
{{- range $pod.tolerations }}
{{- if .key }}
{{- $tolerations = append $tolerations . }}
{{- else if eq (.effect | default "NoSchedule") "NoSchedule" }}
{{- $tolerations = append $tolerations (dict "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- end }}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- $tolerations = append $tolerations (dict "key" . "value" "never" "effect" "NoExecute") }}
{{- end }}
{{- set $pod "tolerations" $tolerations | toYaml }}
{{- end }}

{{- define "pullgate.serverMetadata" -}}
labels: {{- merge (include "pullgate.serverSelector" . | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- merge (dict "kubectl.kubernetes.io/default-container" "pullgate") (.Values.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "pullgate.environment" -}}
env:
  - name: POD_IP
    valueFrom:
      fieldRef:
        fieldPath: status.podIP
  {{- include "pullgate.flags" . | trim | nindent 2 }}
  {{- with .Values.site.bucket }}
  {{- $plain := and (.endpoint | default "" | hasPrefix "http://") "true" }}
  {{- range $variable, $value := dict "AWS_ENDPOINT_URL" .endpoint "AWS_ALLOW_HTTP" $plain "AWS_REGION" .region }}
  {{- if $value }}
  - name: {{ $variable }}
    value: {{ quote $value }}
  {{- end }}
  {{- end }}
  {{- end }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with .Values.site.bucket.existingSecret }}
envFrom:
  - secretRef:
      name: {{ quote . }}
{{- end }}
{{- end }}

{{/* The server's container, without its ports. Its store is the volume named data. */}}
{{- define "pullgate.server" -}}
{{ include "pullgate.container" (list . "pullgate") }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args: [serve]
{{ include "pullgate.environment" . }}
{{ include "pullgate.unprivileged" . }}
# A large store on a slow disk takes a while to index.
startupProbe:
  httpGet: {path: /healthz, port: registry}
  periodSeconds: 1
  failureThreshold: 600
readinessProbe:
  httpGet: {path: /readyz, port: registry}
  periodSeconds: 5
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /healthz, port: registry}
  timeoutSeconds: 5
  failureThreshold: 6
# It goes on serving until every node has taken it out of the Service.
lifecycle:
  preStop:
    exec:
      command: [/bin/pullgate, chart, wait, 5s]
volumeMounts:
  - name: data
    mountPath: /var/lib/registry
  {{- with include "pullgate.secretMounts" . }}{{ trim . | nindent 2 }}{{ end }}
{{- end }}

{{- define "pullgate.secretMounts" -}}
{{- range $directory, $_ := include "pullgate.secrets" . | fromJson }}
- name: {{ $directory }}
  mountPath: /etc/pullgate/{{ $directory }}
  readOnly: true
{{- end }}
{{- end }}

{{- define "pullgate.secretVolumes" -}}
{{- range $directory, $secret := include "pullgate.secrets" . | fromJson }}
- name: {{ $directory }}
  secret:
    secretName: {{ quote $secret }}
{{- end }}
{{- end }}
