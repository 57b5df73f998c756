apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "cortex.metadata" (list . "config") | nindent 2 }}
data:
  {{- include "cortex.configMapData" . | nindent 2 }}
