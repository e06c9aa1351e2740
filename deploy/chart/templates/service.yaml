{{- $isSite := eq .Values.mode "site" }}
{{- $service := $isSite | ternary .Values.site.service (dict "type" "ClusterIP" "port" 5000) -}}
apiVersion: v1
kind: Service
metadata: {{- include "pullgate.metadata" (list . "" .Values.mode) | nindent 2 }}
  {{- with $service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $service.type }}
  selector: {{- include "pullgate.serverSelector" . | nindent 4 }}
  ports:
    - name: registry
      port: {{ $service.port }}
      targetPort: registry
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
