{{- /* OpenShift admits a privileged pod only if its account may use this constraint. */}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
{{- $name := include "gpuhook.name" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-privileged
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" (list . "node") | nindent 4 }}
rules: {{- include "gpuhook.openshiftRule" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-privileged
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" (list . "node") | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-privileged
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ .Release.Namespace | quote }}
  {{- if .Values.eviction.enabled }}
  - kind: ServiceAccount
    name: {{ $name }}-driver
    namespace: {{ .Release.Namespace | quote }}
  {{- end }}
{{- end }}
