{{- if eq .Values.mode "daemonset" }}
{{- $node := .Values.node }}
{{- $setsUp := ne $node.runtime "none" }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "pullgate.metadata" (list . "" "daemonset") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "pullgate.serverSelector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ $node.maxUnavailable }}
  template:
    metadata: {{- include "pullgate.serverMetadata" . | nindent 6 }}
    spec:
      {{- include "pullgate.pod" . | nindent 6 }}
      # The links tell set-up the Service's address, without DNS or the API.
      enableServiceLinks: {{ and $setsUp $node.standby }}
      terminationGracePeriodSeconds: 35
      initContainers:
        - {{ include "pullgate.rootStep" (list . "own-cache" (list "CHOWN" "DAC_OVERRIDE" "FOWNER")) | indent 10 | trim }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [chart, own-cache, /var/lib/registry, {{ int64 (.Values.podSecurityContext).runAsUser | quote }}, {{ include "pullgate.owner" . | quote }}]
          volumeMounts:
            - name: data
              mountPath: /var/lib/registry
        {{- if $setsUp }}
        - {{ include "pullgate.setupStep" (list . "apply") | indent 10 | trim }}
            - --address={{ not $node.expose | ternary "127.0.0.1" "[$(NODE_IP)]" }}:{{ $node.port }}
            {{- if $node.standby }}
            - --standby=[$({{ include "pullgate.name" . | replace "-" "_" | upper }}_SERVICE_HOST)]:5000
            - --probe-standby
            {{- end }}
            {{- range $node.mirrors }}
            - {{ printf "--mirror=%s" . | quote }}
            {{- end }}
            {{- if not $node.fallback }}
            - --no-fallback
            {{- end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if $node.expose }}
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          {{- end }}
        {{- end }}
      containers:
        - {{ include "pullgate.server" . | indent 10 | trim }}
          ports:
            - name: registry
              containerPort: 5000
            {{- if (.Values.privateImages).forwardCredentials }}
            # Only this port asks for passwords in plain HTTP. No Service leads to it, so none leaves its node.
            - name: node-local
              containerPort: 5001
            {{- end }}
              hostPort: {{ $node.port }}
              {{- if not $node.expose }}
              hostIP: 127.0.0.1
              {{- end }}
      volumes:
        {{- include "pullgate.cacheVolume" . | nindent 8 }}
        {{- if $setsUp }}
        {{- include "pullgate.containerdVolume" . | nindent 8 }}
        {{- end }}
        {{- with include "pullgate.secretVolumes" . }}{{ trim . | nindent 8 }}{{ end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "pullgate.metadata" (list . "-peers" "peers") | nindent 2 }}
spec:
  clusterIP: None
  selector: {{- include "pullgate.serverSelector" . | nindent 4 }}
  ports:
    - name: registry
      port: 5000
{{- end }}
