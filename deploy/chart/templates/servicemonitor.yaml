{{- with .Values.serviceMonitor }}
{{- if .enabled }}
{{- $metadata := include "pullgate.metadata" (list $ "" $.Values.mode) | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge $metadata (dict "labels" (.labels | default dict)) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pullgate.serverSelector" $ | nindent 6 }}
  endpoints:
    - port: registry
      path: /metrics
      interval: {{ .interval }}
{{- end }}
{{- end }}
