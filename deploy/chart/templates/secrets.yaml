{{- /* The files that the values give, by their directory under /etc/pullgate. */ -}}
{{- define "pullgate.files" -}}
{{- with .Values }}
{{- dict
  "registries" (and .registries.yaml (merge (dict "registries.yaml" .registries.yaml) (.registries.files | default dict)))
  "policy" (and (.policy).yaml (merge (dict "policy.yaml" (.policy).yaml) ((.policy).files | default dict)))
  "sync" (and (.sync).yaml (merge (dict "images.yaml" (.sync).yaml) ((.sync).files | default dict)))
  "peers" (and .peers.secret (dict "secret" .peers.secret))
  "users" (and .site.htpasswd.users (dict "htpasswd" .site.htpasswd.users)) | toJson }}
{{- end }}
{{- end }}

{{- define "pullgate.secretData" -}}
data:
  {{- range $name, $content := . }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}

{{- range $suffix, $files := include "pullgate.files" . | fromJson }}
{{- if $files }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "pullgate.metadata" (list $ (printf "-%s" $suffix) $.Values.mode) | nindent 2 }}
{{ include "pullgate.secretData" $files }}
{{- end }}
{{- end }}
