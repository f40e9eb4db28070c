# One server, with its models, kernels and disk cache on a volume. docs/deployment.md has the steps.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stateserve-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stateserve
spec:
  replicas: 1
  strategy:
    type: Recreate  # a new pod on another node could not mount the volume while the old one runs
  selector:
    matchLabels:
      app.kubernetes.io/name: stateserve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stateserve
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # longer than the preStop hook plus the default --drain-timeout of 25 s
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # otherwise every mount makes the disk cache's files group-readable
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: stateserve:cpu  # build docker/Dockerfile, and push it to your registry
          env:
            - {name: STATESERVE_MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct}
            - {name: STATESERVE_DISK_CACHE, value: /cache/state}
            - {name: STATESERVE_LOG_FORMAT, value: json}
            - name: STATESERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: stateserve, key: api-key}
            - name: STATESERVE_METRICS_KEY
              valueFrom:
                secretKeyRef: {name: stateserve, key: metrics-key, optional: true}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: stateserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # Threads and the default cache budget follow these limits. For a GPU, add `nvidia.com/gpu: 1`.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          # The port opens once the model is loaded. This allows 30 minutes for the first download.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop:  # SIGTERM closes the port, so it must wait until the Service has stopped routing to the pod
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: stateserve-cache}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: stateserve
spec:
  selector:
    app.kubernetes.io/name: stateserve
  ports:
    - {name: http, port: 8000, targetPort: http}
