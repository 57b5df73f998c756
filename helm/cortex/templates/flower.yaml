{{- if .Values.flower.enabled }}
{{- $pod := dict "root" . "component" "flower" "settings" .Values.flower "replicas" 1 "secretKeys" (list "FLOWER_BASIC_AUTH") }}
{{- $_ := set $pod "args" (list "flower" "--host" "0.0.0.0" "--port" 5555) }}
{{- $_ = set $pod "probes" (dict "port" 5555 "livenessPath" "/healthcheck" "readinessPath" "/healthcheck") }}
{{ include "cortex.deployment" $pod }}
{{- end }}
