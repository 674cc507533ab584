{{- define "gpuhook.name" -}}
{{- .Release.Name | trunc 45 | trimSuffix "-" -}}
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "gpuhook.selector" -}}
app.kubernetes.io/name: gpuhook
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "gpuhook.labels" -}}
{{ include "gpuhook.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "gpuhook.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* What all of the chart's pods share. The image may be on the chosen nodes alone. */}}
{{- define "gpuhook.placement" -}}
hostNetwork: true
enableServiceLinks: false
priorityClassName: {{ .Values.priorityClassName | quote }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- range $key, $value := . }}
  {{ $key | quote }}: {{ $value | toString | quote }}
  {{- end }}
{{- end }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end -}}

{{- define "gpuhook.unprivileged" -}}
securityContext:
  runAsUser: 65534
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}

{{/* Takes (list $ WEIGHT). */}}
{{- define "gpuhook.uninstallMetadata" -}}
name: {{ include "gpuhook.name" (first .) }}-uninstall
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "gpuhook.labels" (list (first .) "uninstall") | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}

{{- define "gpuhook.openshiftRule" -}}
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  resourceNames: [privileged]
  verbs: [use]
{{- end -}}

{{- define "gpuhook.evictors" -}}
- kind: ServiceAccount
  name: {{ include "gpuhook.name" . }}-driver
  namespace: {{ .Release.Namespace | quote }}
{{- range .Values.eviction.serviceAccounts }}
- kind: ServiceAccount
  name: {{ .name | quote }}
  namespace: {{ .namespace | quote }}
{{- end }}
{{- end -}}

{{/* `helm upgrade --reuse-values` from an earlier release has no such value. */}}
{{- define "gpuhook.setsUpNodes" -}}
{{- if ne (toString .Values.setUpNodes) "false" }}true{{ end }}
{{- end }}
