{{- /*
A changed file restarts no pod, and a running server ignores a broken one. So an upgrade would succeed, and each pod
would crash at its next restart. This hook checks copies of the new files before anything is changed.
*/ -}}
{{- define "pullgate.checkHook" -}}
{{ include "pullgate.metadata" (list (first .) (index . 1) "check") }}
annotations:
  helm.sh/hook: pre-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- /* The value is missing after an upgrade with --reuse-values from a chart that lacked it. */}}
{{- if ne (toString .Values.checkOnUpgrade) "false" }}
{{- $secrets := include "pullgate.secrets" . | fromJson }}
{{- range $directory, $files := include "pullgate.files" . | fromJson }}
{{- if $files }}
{{- $suffix := printf "-new-%s" $directory }}
{{- $_ := set $secrets $directory (print (include "pullgate.name" $) $suffix) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "pullgate.checkHook" (list $ $suffix 0) | nindent 2 }}
{{ include "pullgate.secretData" $files }}
{{- end }}
{{- end }}
{{- $pod := include "pullgate.jobPod" . | fromYaml }}
{{- /* The chart's own account may not exist yet. */}}
{{- if .Values.site.bucket.serviceAccountAnnotations }}{{ $_ := unset $pod "serviceAccountName" }}{{ end }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "pullgate.checkHook" (list . "-check" 1) | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels: {{- include "pullgate.selector" (list . "check") | nindent 8 }}
      # A sidecar would keep the Job from ending.
      annotations: {sidecar.istio.io/inject: "false", linkerd.io/inject: disabled}
    spec:
      {{- toYaml $pod | nindent 6 }}
      enableServiceLinks: false
      restartPolicy: Never
      containers:
        - {{ include "pullgate.container" (list . "check") | indent 10 | trim }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [check]
          {{- include "pullgate.environment" . | nindent 10 }}
          {{- include "pullgate.unprivileged" . | nindent 10 }}
          {{- with include "pullgate.secretMounts" . }}
          volumeMounts: {{- trim . | nindent 12 }}
          {{- end }}
      {{- with $secrets }}
      volumes:
        {{- range $directory, $secret := . }}
        - name: {{ $directory }}
          secret:
            secretName: {{ quote $secret }}
        {{- end }}
      {{- end }}
{{- end }}
