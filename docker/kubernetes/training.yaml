# A TensorFlow worker runs any graph that reaches its port, so only this job's pods may call it.
# The policy comes first, so that it applies before the workers start.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deepfm-training
spec:
  podSelector:
    matchLabels: {app: deepfm-training}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: deepfm-training}
---
# Kubeflow's Training Operator gives each worker its TF_CONFIG. Worker 0 publishes.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: deepfm-training
spec:
  runPolicy:
    # backoffLimit does not count the pods that ExitCode replaces, so only this deadline ends a
    # restart loop, such as repeated OOM kills. Set it well above your longest run.
    activeDeadlineSeconds: 86400
  tfReplicaSpecs:
    Worker:
      replicas: 2
      # Only exit codes from 128 up are retried. If one worker dies, all exit with such a code and
      # resume from the checkpoint. Invalid input (1) and a rejected model (3) fail the job.
      restartPolicy: ExitCode
      template:
        metadata:
          labels: {app: deepfm-training}
        spec:
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            fsGroup: 65534
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: tensorflow # the operator requires this name
              image: deepfm-training:1 # push it to your registry and name it here
              args:
                - --train=/workspace/logs
                - --label=click
                - --export-dir=/workspace/models/deepfm
                - --temp-dir=/tmp
              resources:
                requests: {cpu: "4", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: workspace, mountPath: /workspace}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: workspace
              persistentVolumeClaim:
                claimName: deepfm # create it with the access mode ReadWriteMany
            - {name: tmp, emptyDir: {}}
