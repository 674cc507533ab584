{{- if include "gpuhook.setsUpNodes" . }}
{{- $existing := lookup "node.k8s.io/v1" "RuntimeClass" "" "nvidia" }}
{{- $owner := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing }}
{{- if and .Values.runtimeClass.create (or (not $existing) (eq $owner .Release.Name)) }}
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
  labels: {{- include "gpuhook.labels" (list . "runtime") | nindent 4 }}
handler: nvidia
{{- end }}
{{- end }}
