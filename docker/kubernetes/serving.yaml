# Replicas of the image from serving.Dockerfile. Call them at dns:///deepfm:8500.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: deepfm
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  minReadySeconds: 60 # clients discover a new replica before an old one terminates
  selector:
    matchLabels: {app: deepfm}
  template:
    metadata:
      labels: {app: deepfm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/arch: amd64}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serving
          image: deepfm-serving:1 # push it to your registry and name it here
          # A gRPC client re-resolves DNS only when a connection closes.
          args: [--grpc_channel_arguments=grpc.max_connection_age_ms=30000]
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            exec:
              command: [bash, /opt/serving/healthcheck.sh]
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            tcpSocket: {port: grpc}
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"] # keep serving until DNS has removed this replica
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
# Headless, so that the client balances over all replicas. A cluster IP would pin it to one.
apiVersion: v1
kind: Service
metadata:
  name: deepfm
spec:
  clusterIP: None
  selector: {app: deepfm}
  ports:
    - {name: grpc, port: 8500}
    - {name: rest, port: 8501}
---
# The server has no authentication. Label your callers, and add a rule for your Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deepfm
spec:
  podSelector:
    matchLabels: {app: deepfm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {deepfm-client: "true"}
      ports:
        - port: 8500
        - port: 8501
