{{- $pod := dict "root" . "component" "api" "settings" .Values.api "replicas" .Values.api.replicas }}
{{- $_ := set $pod "args" (list "api" "--host" "0.0.0.0" "--port" 8080) }}
{{- $_ = set $pod "secretKeys" (list "CORTEX_API_TOKENS" "MONITOR_TOKEN") }}
{{- $_ = set $pod "probes" (dict "port" 8080 "livenessPath" "/v1/health" "readinessPath" "/v1/ready") }}
{{ include "cortex.deployment" $pod }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "cortex.metadata" (list $ "api") | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ required "ingress.host is required" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "cortex.fullname" $ }}-api
                port: {name: http}
{{- end }}
{{- end }}
