# Rendered from the chart by `UPDATE_DOCS=1 scripts/test kubernetes manifests_are_current`.
# docs/kubernetes.md says how to use it.
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pullgate
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: site
    app.kubernetes.io/version: "0.1.0"
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: v1
kind: Service
metadata:
  name: pullgate
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: site
    app.kubernetes.io/version: "0.1.0"
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: site
  ports:
    - name: registry
      port: 5000
      targetPort: registry
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pullgate
  namespace: "pullgate"
  labels:
    app.kubernetes.io/name: pullgate
    app.kubernetes.io/instance: "pullgate"
    app.kubernetes.io/component: site
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: pullgate
      app.kubernetes.io/instance: "pullgate"
      app.kubernetes.io/component: site
  strategy:
    # Only one server at a time can open a data directory.
    type: Recreate
  template:
    metadata:
      labels:
        app.kubernetes.io/component: site
        app.kubernetes.io/instance: pullgate
        app.kubernetes.io/name: pullgate
      annotations:
        kubectl.kubernetes.io/default-container: pullgate
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      enableServiceLinks: false
      terminationGracePeriodSeconds: 35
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
            - name: PULLGATE_ALIAS
              value: "pullgate,pullgate.pullgate,pullgate.pullgate.svc,pullgate.pullgate.svc.cluster.local"
            - name: PULLGATE_CACHE_SIZE
              value: "20GiB"
            - name: PULLGATE_LISTEN
              value: ":5000"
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
            - name: registries
              mountPath: /etc/pullgate/registries
              readOnly: true
          ports:
            - name: registry
              containerPort: 5000
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: "pullgate"
        - name: registries
          secret:
            secretName: "pullgate-registries"
