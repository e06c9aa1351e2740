{{- with .Values }}
{{- $secrets := dict
  "registries" (and .registries.yaml (merge (dict "registries.yaml" .registries.yaml) (.registries.files | default dict)))
  "peers" (and .peers.secret (dict "secret" .peers.secret))
  "users" (and .site.htpasswd.users (dict "htpasswd" .site.htpasswd.users)) }}
{{- range $suffix, $files := $secrets }}
{{- if $files }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "pullgate.metadata" (list $ (printf "-%s" $suffix) $.Values.mode) | nindent 2 }}
data:
  {{- range $name, $content := $files }}
  {{ quote $name }}: {{ b64enc $content | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
