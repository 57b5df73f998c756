{{- define "cortex.configMapData" -}}
{{- merge (dict "cortex.yaml" .Values.config) .Values.files | toYaml -}}
{{- end -}}

{{/*
Argument: a dict with root, component, args and settings. Optional keys: secretKeys,
gracePeriodSeconds, probes and restartPolicy.
*/}}
{{- define "cortex.podTemplate" -}}
{{- $values := .root.Values -}}
metadata:
  labels:
    {{- include "cortex.selectorLabels" (list .root .component) | nindent 4 }}
  annotations:
    {{- merge (dict "checksum/config" (include "cortex.configMapData" .root | sha256sum)) $values.podAnnotations | toYaml | nindent 4 }}
spec:
  restartPolicy: {{ .restartPolicy | default "Always" }}
  terminationGracePeriodSeconds: {{ .gracePeriodSeconds | default 30 }}
  automountServiceAccountToken: false
  # Service link variables, such as FLOWER_PORT, would be read as settings.
  enableServiceLinks: false
  {{- with $values.serviceAccountName }}
  serviceAccountName: {{ . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . }}
    {{- end }}
  {{- end }}
  nodeSelector: {{ .settings.nodeSelector | default dict | toJson }}
  tolerations: {{ .settings.tolerations | default list | toJson }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "cortex.selectorLabels" (list .root .component) | nindent 10 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    {{- if .settings.sandbox }}
    seccompProfile: {type: Unconfined}
    appArmorProfile: {type: Unconfined}
  # bubblewrap mounts a new /proc. That needs procMount: Unmasked, which needs a user namespace.
  hostUsers: false
    {{- else }}
    seccompProfile: {type: RuntimeDefault}
    {{- end }}
  volumes:
    - name: agent
      configMap:
        name: {{ include "cortex.fullname" .root }}-{{ ternary "migrate" "config" (eq .component "migrate") }}
    - name: tmp
      emptyDir: {}
    {{- with .settings.workspaceClaim }}
    - name: workspace
      persistentVolumeClaim: {claimName: {{ . }}}
    {{- end }}
    {{- with $values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  containers:
    - name: cortex
      image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: {{ toStrings .args | toJson }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        {{- if .settings.sandbox }}
        procMount: Unmasked
        {{- end }}
      resources: {{ toJson .settings.resources }}
      volumeMounts:
        - {name: agent, mountPath: /agent, readOnly: true}
        - {name: tmp, mountPath: /tmp}
        {{- if .settings.workspaceClaim }}
        - {name: workspace, mountPath: /workspace}
        {{- end }}
        {{- with $values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- $envFrom := $values.envFrom }}
      {{- range .settings.secrets }}
      {{- $envFrom = append $envFrom (dict "secretRef" (dict "name" .)) }}
      {{- end }}
      envFrom: {{ toJson $envFrom }}
      env:
        {{- $optionalKeys := list "CORTEX_WEBHOOK_SECRET" "CORTEX_ENCRYPTION_KEY" }}
        {{- range concat (list "CORTEX_DATABASE_URL" "CORTEX_REDIS_URL") $optionalKeys (.secretKeys | default list) }}
        - name: {{ ternary "SERVICE_TOKENS" . (eq . "CORTEX_API_TOKENS") }}
          valueFrom:
            secretKeyRef: {name: {{ $values.existingSecret }}, key: {{ . }}, optional: {{ has . $optionalKeys }}}
        {{- end }}
        {{- if eq .component "api" }}
        - name: CORTEX_API_TOKENS
          value: "$(SERVICE_TOKENS);$(MONITOR_TOKEN):monitor"
        {{- end }}
        {{- with $values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .probes }}
      ports:
        - {name: http, containerPort: {{ .port }}}
      startupProbe:
        httpGet: {port: http, path: {{ .livenessPath }}}
        periodSeconds: 2
        failureThreshold: 90
      # Fails after two minutes. By then, a worker with a blocked event loop has already lost its steps.
      livenessProbe:
        httpGet: {port: http, path: {{ .livenessPath }}}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 12
      {{- with .readinessPath }}
      readinessProbe:
        httpGet: {port: http, path: {{ . }}}
        periodSeconds: 5
        timeoutSeconds: 5
      # Keep serving requests until the pod is removed from the Service's endpoints.
      lifecycle:
        preStop:
          exec: {command: [sleep, "5"]}
      {{- end }}
      {{- end }}
{{- end -}}

{{/* Argument: the dict for cortex.podTemplate, plus replicas unless an autoscaler sets the count. */}}
{{- define "cortex.deployment" -}}
{{- $rootAndComponent := list .root .component -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "cortex.metadata" $rootAndComponent | nindent 2 }}
spec:
  {{- with .replicas }}
  replicas: {{ . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "cortex.selectorLabels" $rootAndComponent | nindent 6 }}
  template:
    {{- include "cortex.podTemplate" . | nindent 4 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "cortex.metadata" $rootAndComponent | nindent 2 }}
spec:
  maxUnavailable: 25%
  selector:
    matchLabels:
      {{- include "cortex.selectorLabels" $rootAndComponent | nindent 6 }}
{{- if .probes.readinessPath }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "cortex.metadata" $rootAndComponent | nindent 2 }}
spec:
  selector:
    {{- include "cortex.selectorLabels" $rootAndComponent | nindent 4 }}
  ports:
    - {name: http, port: {{ .probes.port }}, targetPort: http}
{{- end }}
{{- if .root.Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "cortex.metadata" $rootAndComponent | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "cortex.selectorLabels" $rootAndComponent | nindent 6 }}
  policyTypes: [Ingress]
  {{- if .probes.readinessPath }}
  {{- $allowedPeers := .root.Values.networkPolicy.from }}
  {{- if not $allowedPeers }}{{ fail "networkPolicy.from must list the peers that may connect to the API when networkPolicy.enabled is true" }}{{ end }}
  ingress:
    - from: {{ toJson $allowedPeers }}
      ports: [{port: http}]
  {{- end }}
{{- end }}
{{- end -}}
