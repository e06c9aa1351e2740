{{- if eq .Values.mode "site" }}
{{- $site := .Values.site }}
{{- $name := include "pullgate.name" . }}
{{- $persists := and $site.persistence.enabled (not $site.bucket.url) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "pullgate.metadata" (list . "" "site") | nindent 2 }}
spec:
  replicas: {{ $site.replicas }}
  selector:
    matchLabels: {{- include "pullgate.serverSelector" . | nindent 6 }}
  strategy:
    {{- if $persists }}
    # Only one server at a time can open a data directory.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  template:
    metadata: {{- include "pullgate.serverMetadata" . | nindent 6 }}
    spec:
      {{- include "pullgate.pod" . | nindent 6 }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35
      {{- if $site.bucket.url }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "pullgate.serverSelector" . | nindent 14 }}
      {{- end }}
      containers:
        - {{ include "pullgate.server" . | indent 10 | trim }}
          ports:
            - name: registry
              containerPort: 5000
      volumes:
        - name: data
          {{- if $persists }}
          persistentVolumeClaim:
            claimName: {{ $site.persistence.existingClaim | default $name | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with include "pullgate.secretVolumes" . }}{{ trim . | nindent 8 }}{{ end }}
{{- if and $persists (not $site.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "pullgate.metadata" (list . "" "site") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $site.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ $site.persistence.size }}
{{- end }}
{{- if gt (int $site.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "pullgate.metadata" (list . "" "site") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "pullgate.serverSelector" . | nindent 6 }}
{{- end }}
{{- with $site.bucket.serviceAccountAnnotations }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "pullgate.metadata" (list $ "" "site") | nindent 2 }}
  annotations: {{- toYaml . | nindent 4 }}
automountServiceAccountToken: false
{{- end }}
{{- end }}
