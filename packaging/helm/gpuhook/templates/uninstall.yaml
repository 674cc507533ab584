{{- if include "gpuhook.setsUpNodes" . }}
{{- /* A pod cannot tell its own restart from an uninstall, so Helm starts these for the latter. */}}
{{- $name := include "gpuhook.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "gpuhook.uninstallMetadata" (list . 0) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "gpuhook.uninstallMetadata" (list . 0) | nindent 2 }}
rules:
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [{{ $name | quote }}, {{ $name }}-uninstall]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  {{- include "gpuhook.openshiftRule" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "gpuhook.uninstallMetadata" (list . 1) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name }}-uninstall
subjects:
  - kind: ServiceAccount
    name: {{ $name }}-uninstall
    namespace: {{ .Release.Namespace | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "gpuhook.uninstallMetadata" (list . 2) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "gpuhook.selector" (list . "uninstall") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpuhook.labels" (list . "uninstall") | nindent 8 }}
    spec:
      {{- include "gpuhook.placement" . | nindent 6 }}
      hostPID: true
      serviceAccountName: {{ $name }}-uninstall
      initContainers:
        - name: uninstall
          {{- include "gpuhook.image" . | nindent 10 }}
          args:
            - node
            - uninstall
            - --directory={{ .Values.directory }}
            - --ready-file={{ .Values.readyFile }}
            - --unless-daemonset={{ .Release.Namespace }}/{{ $name }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            privileged: true
      containers:
        - name: done
          {{- include "gpuhook.image" . | nindent 10 }}
          args: [node, idle]
          {{- include "gpuhook.unprivileged" . | nindent 10 }}
---
# Helm waits for Jobs, and not for DaemonSets.
apiVersion: batch/v1
kind: Job
metadata: {{- include "gpuhook.uninstallMetadata" (list . 3) | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "gpuhook.labels" (list . "uninstall-wait") | nindent 8 }}
    spec:
      {{- include "gpuhook.placement" . | nindent 6 }}
      restartPolicy: Never
      serviceAccountName: {{ $name }}-uninstall
      containers:
        - name: wait
          {{- include "gpuhook.image" . | nindent 10 }}
          args:
            - node
            - await
            - --timeout={{ .Values.uninstall.timeoutSeconds | int }}
            - {{ .Release.Namespace }}/{{ $name }}-uninstall
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "gpuhook.unprivileged" . | nindent 10 }}
{{- end }}
