# The workers of one domain, scaled by KEDA on their backlog. Copy both for each domain.
# They need an image built from the Dockerfile with your skillq.toml and modules in /project, a secret "skillq" with
# SKILLQ_URL, SKILLQ_FILES_URL and the secrets that you grant, and docker/seccomp.json on each node.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: skillq-worker-data
spec:
  selector:
    matchLabels: {app: skillq-worker, domain: data}
  template:
    metadata:
      labels: {app: skillq-worker, domain: data}
    spec:
      terminationGracePeriodSeconds: 35 # The drain time, and then time to requeue jobs.
      automountServiceAccountToken: false
      enableServiceLinks: false # A service named skillq would set SKILLQ_* variables.
      containers:
        - name: worker
          image: localhost/skillq
          args: [worker, --domain, data, --concurrency, "2"]
          envFrom:
            - secretRef: {name: skillq}
          env:
            - {name: SKILLQ_LOG_FORMAT, value: json}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: Localhost, localhostProfile: skillq/seccomp.json}
            appArmorProfile: {type: Unconfined}
          readinessProbe:
            exec: {command: [skillq, health, --live]}
            periodSeconds: 15
            timeoutSeconds: 10
          livenessProbe: # The threshold is high, because the probe also fails while Redis is unavailable.
            exec: {command: [skillq, health, --live]}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 10
          volumeMounts:
            - {name: scratch, mountPath: /var/tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: skillq-worker-data
spec:
  scaleTargetRef: {name: skillq-worker-data}
  minReplicaCount: 1 # Other domains may go to 0, as long as one worker is left for delays, schedules and recovery.
  maxReplicaCount: 20
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # Running jobs count too, or a worker would be removed during a long job.
        query: max(skillq_queue_depth{domain="data"} + skillq_jobs_running{domain="data"})
        threshold: "10" # Jobs for each worker. For async functions, hundreds.
