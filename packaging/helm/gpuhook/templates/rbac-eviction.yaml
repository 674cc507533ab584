{{- if .Values.eviction.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gpuhook.name" . }}-driver
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" (list . "eviction") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gpuhook.name" . }}-driver
  labels: {{- include "gpuhook.labels" (list . "eviction") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list{{ if .Values.eviction.force }}, delete{{ end }}]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "gpuhook.name" . }}-driver
  labels: {{- include "gpuhook.labels" (list . "eviction") | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gpuhook.name" . }}-driver
subjects: {{- include "gpuhook.evictors" . | nindent 2 }}
{{- else if or .Values.eviction.force .Values.eviction.serviceAccounts }}
{{- fail "eviction.force and eviction.serviceAccounts grant nothing alone; set eviction.enabled too" }}
{{- end }}
