# Rendered from the chart by `UPDATE_DOCS=1 scripts/test kubernetes manifests_are_current`.
# docs/kubernetes.md says how to use it.
---
apiVersion: v1
kind: Service
metadata:
  name: pullgate-uninstall
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: uninstall
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pullgate-uninstall
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pullgate
      app.kubernetes.io/instance: "pullgate"
      app.kubernetes.io/component: uninstall
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pullgate
        app.kubernetes.io/instance: "pullgate"
        app.kubernetes.io/component: uninstall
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
      enableServiceLinks: false
      # For the removal of a large cache, which may outlast the Job.
      terminationGracePeriodSeconds: 300
      initContainers:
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
            - --undo
            - --node-root=/host
            - --owner=pullgate/pullgate
          imagePullPolicy: IfNotPresent
        - name: remove-cache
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
              add: [DAC_OVERRIDE]
          imagePullPolicy: IfNotPresent
          args: [chart, remove-cache, /var/lib/registry, "pullgate/pullgate"]
          volumeMounts:
            - name: data
              mountPath: /var/lib/registry
      containers:
        - name: done
          image: "pullgate:0.1.0"
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          imagePullPolicy: IfNotPresent
          args: [chart, wait, 24h]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: containerd
          hostPath:
            path: "/etc/containerd"
            type: Directory
        - name: data
          hostPath:
            path: "/var/lib/pullgate-node"
            type: DirectoryOrCreate
---
apiVersion: batch/v1
kind: Job
metadata:
  name: pullgate-uninstall
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: uninstall
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pullgate
        app.kubernetes.io/instance: "pullgate"
        app.kubernetes.io/component: uninstall-wait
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
      - effect: NoSchedule
        operator: Exists
      - effect: NoExecute
        key: node.kubernetes.io/not-ready
        value: never
      - effect: NoExecute
        key: node.kubernetes.io/unreachable
        value: never
      enableServiceLinks: false
      restartPolicy: OnFailure
      containers:
        - name: wait
          image: "pullgate:0.1.0"
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          imagePullPolicy: IfNotPresent
          args: [chart, wait, 40s, pullgate-uninstall]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
