{{- if include "gpuhook.setsUpNodes" . }}
{{- range $key, $_ := include "gpuhook.labels" (list . "node") | fromYaml }}
{{- if hasKey ($.Values.podLabels | default dict) $key }}
{{- fail (printf "the chart sets the label %s itself; remove it from podLabels" $key) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpuhook.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gpuhook.labels" (list . "node") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gpuhook.selector" (list . "node") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuhook.labels" (list . "node") | nindent 8 }}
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
      # An install that has begun is finished first, and may be waiting for the engine.
      terminationGracePeriodSeconds: 120
      containers:
        - name: gpuhook
          {{- include "gpuhook.image" . | nindent 10 }}
          args:
            - node
            - run
            - --directory={{ .Values.directory }}
            - --ready-file={{ .Values.readyFile }}
            {{- range .Values.engines }}
            - --engine={{ . }}
            {{- end }}
            {{- if .Values.setAsDefault }}
            - --set-as-default
            {{- end }}
            {{- with .Values.devicePlugin }}
            {{- if and .enabled (contains "cdi" (.deviceListStrategy | default "cdi")) }}
            - --enable-cdi
            {{- end }}
            {{- end }}
            {{- if .Values.enableCdi }}
            - --enable-cdi
            {{- end }}
            {{- with .Values.linkDirectory }}
            - --link-dir={{ . }}
            {{- end }}
            - --
            - --interval={{ .Values.watch.intervalSeconds | int }}
            - --listen={{ contains ":" .Values.metrics.address | ternary "[%s]" "%s" | replace "%s" .Values.metrics.address }}:{{ .Values.metrics.port | int }}
            {{- if .Values.watch.events }}
            - --events
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # `kubectl exec` lands in the node's mount namespace.
            - name: PATH
              value: {{ .Values.directory }}/current/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
            {{- with .Values.config }}
            - name: GPUHOOK_NODE_CONFIG
              value: {{ replace "$" "$$" . | toJson }}
            {{- end }}
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port | int }}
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
