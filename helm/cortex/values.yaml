image:
  # Required. Build docker/Dockerfile and push it to your own registry.
  repository: ""
  tag: ""  # Defaults to the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# Required. The contents of cortex.yaml: --set-file config=cortex.yaml
config: ""
# Extra files for the directory of cortex.yaml, such as handlers. Maps file name to contents.
files: {}

# The name of an existing Secret.
# Required keys: CORTEX_DATABASE_URL, CORTEX_REDIS_URL, CORTEX_API_TOKENS, MONITOR_TOKEN and, if
# flower.enabled is true, FLOWER_BASIC_AUTH.
# Optional keys: CORTEX_WEBHOOK_SECRET, CORTEX_ENCRYPTION_KEY.
existingSecret: cortex
# Added to every pod, in Kubernetes syntax. Set each ${VARIABLE} that the config uses here.
env: []
envFrom: []
volumes: []
volumeMounts: []
# An existing ServiceAccount, for example for a cloud provider's workload identity.
serviceAccountName: ""
podAnnotations: {}

api:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

workerDefaults:
  concurrency: 200
  graceSeconds: 60
  minReplicas: 0  # At least 1 without KEDA. The replica count if autoscaling.mode is none.
  maxReplicas: 10
  secrets: []  # Names of Secrets with model and tool API keys. Only worker pods receive them.
  # Enable for a queue whose tasks run code. bubblewrap needs privileges that the restricted Pod
  # Security Standard forbids.
  sandbox: false
  workspaceClaim: ""  # A PersistentVolumeClaim, mounted at /workspace.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# Overrides of workerDefaults, by queue name. The chart creates a Deployment for `default`, for each
# `queue` in the config and for each queue listed here.
workers: {}

autoscaling:
  mode: auto  # auto, keda, hpa or none. auto selects keda if KEDA is installed, and otherwise hpa.
  pollingSeconds: 10
  cooldownSeconds: 120  # How long demand must stay lower before the workers scale down.
  cpuPercent: 70  # The target CPU utilization in hpa mode.

flower:
  enabled: false
  resources:
    requests: {cpu: 50m, memory: 256Mi}
    limits: {memory: 1Gi}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: false
  # Peers that may connect to the API and Flower. Include KEDA, Prometheus and the ingress controller.
  from: []

monitoring:
  serviceMonitor: false
  rules: false  # files/rules.yaml, as a PrometheusRule.
  dashboard: false  # files/dashboard.json, as a ConfigMap for Grafana's sidecar.
  labels: {}  # Labels that your Prometheus uses to select the ServiceMonitor and PrometheusRule.
