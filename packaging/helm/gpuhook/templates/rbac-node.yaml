apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gpuhook.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" (list . "node") | nindent 4 }}
{{- if or .Values.watch.events .Values.eviction.enabled }}
---
# Events about a node are kept in the namespace "default".
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "gpuhook.name" . }}-events
  namespace: default
  labels: {{- include "gpuhook.labels" (list . "node") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "gpuhook.name" . }}-events
  namespace: default
  labels: {{- include "gpuhook.labels" (list . "node") | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "gpuhook.name" . }}-events
subjects:
  {{- if .Values.watch.events }}
  - kind: ServiceAccount
    name: {{ include "gpuhook.name" . }}
    namespace: {{ .Release.Namespace | quote }}
  {{- end }}
  {{- if .Values.eviction.enabled }}
  {{- include "gpuhook.evictors" . | nindent 2 }}
  {{- end }}
{{- end }}
