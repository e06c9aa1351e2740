{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "pullgate.metadata" (list . "" .Values.mode) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pullgate.serverSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 5000
          protocol: TCP
      from:
        - podSelector:
            matchLabels: {{- include "pullgate.serverSelector" . | nindent 14 }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
