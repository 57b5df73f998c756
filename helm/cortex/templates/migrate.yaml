# The migration hook runs before the release's ConfigMap is created or updated, so it needs a separate one.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cortex.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  {{- include "cortex.configMapData" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "cortex.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    {{- include "cortex.podTemplate" (dict "root" . "component" "migrate" "args" (list "migrate") "settings" .Values.api "restartPolicy" "Never") | nindent 4 }}
