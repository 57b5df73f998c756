{{- define "cortex.fullname" -}}
{{- ternary .Release.Name (printf "%s-cortex" .Release.Name) (contains "cortex" .Release.Name) | trunc 32 | trimSuffix "-" -}}
{{- end -}}

{{/* Argument: a list of the root context and the component name. */}}
{{- define "cortex.selectorLabels" -}}
app.kubernetes.io/name: cortex
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Argument: a list of the root context and the component name. The caller may append labels. */}}
{{- define "cortex.metadata" -}}
{{- $root := first . -}}
name: {{ include "cortex.fullname" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "cortex.selectorLabels" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* Argument: a queue name. A name that is too long or invalid for Kubernetes is hashed. */}}
{{- define "cortex.workerComponent" -}}
{{- if regexMatch "^[a-z0-9]([a-z0-9-]{0,12}[a-z0-9])?$" . -}}
worker-{{ . }}
{{- else -}}
worker-{{ sha256sum . | trunc 8 }}
{{- end -}}
{{- end -}}

{{- define "cortex.autoscalingMode" -}}
{{- if ne .Values.autoscaling.mode "auto" -}}
{{ .Values.autoscaling.mode }}
{{- else -}}
{{ ternary "keda" "hpa" (.Capabilities.APIVersions.Has "keda.sh/v1alpha1") }}
{{- end -}}
{{- end -}}
