{{/* The directory of the node's that holds containerd's config.toml and its hosts.toml directory. */}}
{{- define "pullgate.containerdDir" -}}
{{- with .Values.node }}
{{- if .hostsDir }}{{ clean .hostsDir | dir }}
{{- else if eq .runtime "containerd" }}/etc/containerd
{{- else }}/var/lib/rancher/{{ .runtime }}/agent/etc/containerd
{{- end }}
{{- end }}
{{- end }}

{{/* A container that runs to its end as root. Takes the root, its name and the capabilities that it needs. */}}
{{- define "pullgate.rootStep" -}}
{{ include "pullgate.container" (initial .) }}
securityContext:
  runAsUser: 0
  runAsGroup: 0
  runAsNonRoot: false
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- with last . }}
    add: [{{ join ", " . }}]
    {{- end }}
{{- end }}

{{/* Takes the root, and apply or undo. It ends with the list of arguments, so that more can follow. */}}
{{- define "pullgate.setupStep" -}}
{{- $root := first . -}}
{{ include "pullgate.rootStep" (list $root "setup" list) }}
volumeMounts:
  - name: containerd
    mountPath: {{ include "pullgate.containerdDir" $root | printf "/host%s" | quote }}
args:
  - setup
  - {{ $root.Values.node.runtime }}
  - --{{ last . }}
  - --node-root=/host
  - --owner={{ include "pullgate.owner" $root }}
  {{- with $root.Values.node.hostsDir }}
  - {{ clean . | printf "--hosts-dir=%s" | quote }}
  {{- end }}
{{- end }}

{{- define "pullgate.containerdVolume" -}}
- name: containerd
  hostPath:
    path: {{ include "pullgate.containerdDir" . | quote }}
    type: Directory
{{- end }}

{{/* The node resolves this path, so it may be a link. */}}
{{- define "pullgate.cacheVolume" -}}
- name: data
  hostPath:
    path: {{ clean .Values.node.cacheDir | quote }}
    type: DirectoryOrCreate
{{- end }}

{{/* Marks the release's files on a node, so that another release leaves them alone. */}}
{{- define "pullgate.owner" -}}
{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}
