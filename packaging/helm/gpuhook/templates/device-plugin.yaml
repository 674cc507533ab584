{{- /* `helm upgrade --reuse-values` from a release without the plugin has no such block. */}}
{{- $plugin := .Values.devicePlugin | default dict }}
{{- if $plugin.enabled }}
{{- $port := $plugin.metricsPort | default 9413 | int }}
{{- if eq $port (.Values.metrics.port | int) }}
{{- fail "devicePlugin.metricsPort is the same as metrics.port; give each its own" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuhook.name" . }}-device-plugin
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" (list . "device-plugin") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuhook.selector" (list . "device-plugin") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuhook.labels" (list . "device-plugin") | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "gpuhook.placement" . | nindent 6 }}
      hostPID: true
      serviceAccountName: {{ include "gpuhook.name" . }}
      automountServiceAccountToken: {{ .Values.watch.events }}
      containers:
        - name: device-plugin
          {{- include "gpuhook.image" . | nindent 10 }}
          args:
            - device-plugin
            - --node-directory={{ .Values.directory }}
            - --interval={{ .Values.watch.intervalSeconds | int }}
            - --listen={{ contains ":" .Values.metrics.address | ternary "[%s]" "%s" | replace "%s" .Values.metrics.address }}:{{ $port }}
            {{- if .Values.watch.events }}
            - --events
            {{- end }}
          # Variables, so that `kubectl exec ... gpuhook device-plugin --once` has the same settings.
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # `kubectl exec` lands in the node's mount namespace.
            - name: PATH
              value: {{ .Values.directory }}/current/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
            {{- range $name, $value := dict "MIG_STRATEGY" $plugin.migStrategy "DEVICE_LIST_STRATEGY" $plugin.deviceListStrategy "KUBELET_SOCKET" $plugin.kubeletSocket "GPUHOOK_PLUGIN_CONFIG" $plugin.config }}
            {{- with $value }}
            - name: {{ $name }}
              value: {{ replace "$" "$$" . | toJson }}
            {{- end }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ $port }}
          readinessProbe:
            httpGet:
              {{- with get (dict "127.0.0.1" "127.0.0.1" "::1" "::1") .Values.metrics.address }}
              host: {{ . | quote }}
              {{- end }}
              port: metrics
              path: /healthz
            periodSeconds: 3
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            privileged: true
{{- end }}
