# Rendered from the chart by `UPDATE_DOCS=1 scripts/test kubernetes manifests_are_current`.
# docs/kubernetes.md says how to use it.
---
apiVersion: v1
kind: Service
metadata:
  name: pullgate-peers
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: peers
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: daemonset
  ports:
    - name: registry
      port: 5000
---
apiVersion: v1
kind: Service
metadata:
  name: pullgate
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: daemonset
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: daemonset
  ports:
    - name: registry
      port: 5000
      targetPort: registry
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pullgate
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: daemonset
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pullgate
      app.kubernetes.io/instance: "pullgate"
      app.kubernetes.io/component: daemonset
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/component: daemonset
        app.kubernetes.io/instance: pullgate
        app.kubernetes.io/name: pullgate
      annotations:
        kubectl.kubernetes.io/default-container: pullgate
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      priorityClassName: system-node-critical
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - operator: Exists
      # The links tell set-up the Service's address, without DNS or the API.
      enableServiceLinks: true
      terminationGracePeriodSeconds: 35
      initContainers:
        - name: own-cache
          image: "pullgate:0.1.0"
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, FOWNER]
          imagePullPolicy: IfNotPresent
          args: [chart, own-cache, /var/lib/registry, "65532", "pullgate/pullgate"]
          volumeMounts:
            - name: data
              mountPath: /var/lib/registry
        - name: setup
          image: "pullgate:0.1.0"
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: containerd
              mountPath: "/host/etc/containerd"
          args:
            - setup
            - containerd
            - --apply
            - --node-root=/host
            - --owner=pullgate/pullgate
            - --address=127.0.0.1:5050
            - --standby=[$(PULLGATE_SERVICE_HOST)]:5000
            - --probe-standby
          imagePullPolicy: IfNotPresent
      containers:
        - name: pullgate
          image: "pullgate:0.1.0"
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          imagePullPolicy: IfNotPresent
          args: [serve]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: PULLGATE_ADVERTISE
              value: "$(POD_IP)"
            - name: PULLGATE_CACHE_SIZE
              value: "20GiB"
            - name: PULLGATE_LISTEN
              value: ":5000"
            - name: PULLGATE_MIN_FREE
              value: "22%"
            - name: PULLGATE_PEER
              value: "pullgate-peers"
            - name: PULLGATE_PEER_SECRET_FILE
              value: "/etc/pullgate/peers/secret"
            - name: PULLGATE_READ_ONLY
              value: "true"
            - name: PULLGATE_REGISTRIES
              value: "/etc/pullgate/registries/registries.yaml"
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # A large store on a slow disk takes a while to index.
          startupProbe:
            httpGet: {path: /healthz, port: registry}
            periodSeconds: 1
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /readyz, port: registry}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: registry}
            timeoutSeconds: 5
            failureThreshold: 6
          # It goes on serving until every node has taken it out of the Service.
          lifecycle:
            preStop:
              exec:
                command: [/bin/pullgate, chart, wait, 5s]
          volumeMounts:
            - name: data
              mountPath: /var/lib/registry
            - name: peers
              mountPath: /etc/pullgate/peers
              readOnly: true
            - name: registries
              mountPath: /etc/pullgate/registries
              readOnly: true
          ports:
            - name: registry
              containerPort: 5000
              hostPort: 5050
              hostIP: 127.0.0.1
      volumes:
        - name: data
          hostPath:
            path: "/var/lib/pullgate-node"
            type: DirectoryOrCreate
        - name: containerd
          hostPath:
            path: "/etc/containerd"
            type: Directory
        - name: peers
          secret:
            secretName: "pullgate-peers"
        - name: registries
          secret:
            secretName: "pullgate-registries"
