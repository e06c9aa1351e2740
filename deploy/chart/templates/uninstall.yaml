{{- /*
A pod that is told to stop cannot tell an uninstall from a restart, so it undoes nothing. These hooks do, once the
release is gone. Helm waits for a Job but not for a DaemonSet, so the Job watches the DaemonSet's pods through DNS:
each appears there when its node is done.
*/ -}}
{{- define "pullgate.hook" -}}
{{ include "pullgate.metadata" (list (first .) "-uninstall" "uninstall") }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- $node := .Values.node }}
{{- $setsUp := ne $node.runtime "none" }}
{{- if and (eq .Values.mode "daemonset") $node.uninstall.enabled (or $setsUp (not $node.uninstall.keepCache)) }}
{{- $selector := include "pullgate.selector" (list . "uninstall") }}
apiVersion: v1
kind: Service
metadata: {{- include "pullgate.hook" (list . 0) | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- $selector | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "pullgate.hook" (list . 0) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- include "pullgate.pod" . | nindent 6 }}
      enableServiceLinks: false
      # For the removal of a large cache, which may outlast the Job.
      terminationGracePeriodSeconds: 300
      initContainers:
        {{- if $setsUp }}
        - {{ include "pullgate.setupStep" (list . "undo") | indent 10 | trim }}
          imagePullPolicy: IfNotPresent
        {{- end }}
        {{- if not $node.uninstall.keepCache }}
        - {{ include "pullgate.rootStep" (list . "remove-cache" (list "DAC_OVERRIDE")) | indent 10 | trim }}
          imagePullPolicy: IfNotPresent
          args: [chart, remove-cache, /var/lib/registry, {{ include "pullgate.owner" . | quote }}]
          volumeMounts:
            - name: data
              mountPath: /var/lib/registry
        {{- end }}
      containers:
        - {{ include "pullgate.container" (list . "done") | indent 10 | trim }}
          imagePullPolicy: IfNotPresent
          args: [chart, wait, 24h]
          {{- include "pullgate.unprivileged" . | nindent 10 }}
      volumes:
        {{- if $setsUp }}
        {{- include "pullgate.containerdVolume" . | nindent 8 }}
        {{- end }}
        {{- if not $node.uninstall.keepCache }}
        {{- include "pullgate.cacheVolume" . | nindent 8 }}
        {{- end }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "pullgate.hook" (list . 1) | nindent 2 }}
spec:
  template:
    metadata:
      labels: {{- include "pullgate.selector" (list . "uninstall-wait") | nindent 8 }}
    spec:
      {{- include "pullgate.jobPod" . | nindent 6 }}
      enableServiceLinks: false
      restartPolicy: OnFailure
      containers:
        - {{ include "pullgate.container" (list . "wait") | indent 10 | trim }}
          imagePullPolicy: IfNotPresent
          args: [chart, wait, {{ $node.uninstall.wait }}, {{ include "pullgate.name" . }}-uninstall]
          {{- include "pullgate.unprivileged" . | nindent 10 }}
{{- end }}
