image:
  # The name in the archive that `make image` builds.
  repository: localhost/gpuhook
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Install gpuhook on the nodes. Turn this off where it is the GPU Operator's toolkit, and the chart is
# only for the device plugin or the rights to evict. `directory` is then /usr/local/nvidia/gpuhook.
setUpNodes: true

# Where gpuhook lives on each node. It must be writable and allow programs.
directory: /opt/gpuhook

# containerd, crio, docker, k3s, rke2, k0s or microk8s. By default, those found on the node.
engines: []
# Use gpuhook for every pod, not only for those with `runtimeClassName: nvidia`.
# Turning it on or off restarts the engine. Pods keep running.
setAsDefault: false
# Turn CDI on in containerd 1.7, for NVIDIA's device plugin with a CDI strategy.
enableCdi: false
# Where NVIDIA's program names are linked, if not in /usr/local/bin. k3s and RKE2 need it on their PATH.
linkDirectory: ""

# The text of the nodes' /etc/gpuhook/config.toml. If empty, each node's own file applies.
config: ""

# A file to keep on the node while the driver is usable, for pods of yours to wait for.
readyFile: ""

# Offer nvidia.com/gpu to the kubelet, in place of NVIDIA's device plugin. See docs/device-plugin.md.
devicePlugin:
  # Turning it on also turns CDI on in the engine, which restarts once. Pods keep running.
  enabled: false
  # none, single or mixed. By default, what `config` says, or else none.
  migStrategy: ""
  # envvar or volume-mounts, for an engine without CDI. By default, what `config` says, or else CDI.
  deviceListStrategy: ""
  # The text of a config file of NVIDIA's device plugin, such as one for time-slicing.
  config: ""
  # By default, /var/lib/kubelet/device-plugins/kubelet.sock.
  kubeletSocket: ""
  # At metrics.address.
  metricsPort: 9413

runtimeClass:
  # One that exists already, such as the GPU Operator's or k3s's, is left as it is.
  create: true

watch:
  intervalSeconds: 60
  # Post Events on the node. Without them, the DaemonSet has no credentials at all.
  events: true

metrics:
  # On the node's network. 0.0.0.0 lets a Prometheus elsewhere scrape them.
  address: 127.0.0.1
  port: 9412

# The service account <release>-driver, for the pod that runs `gpuhook node prepare`.
eviction:
  # Off unless asked for: the account may patch every node and evict every pod.
  enabled: false
  # Also allow deleting pods, which --force needs.
  force: false
  # More accounts to give the same rights, each with a name and a namespace.
  serviceAccounts: []

uninstall:
  # How long `helm uninstall` waits for the nodes. Keep it under Helm's own --timeout.
  timeoutSeconds: 240

nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
priorityClassName: system-node-critical
podAnnotations: {}
# The chart's own app.kubernetes.io/ labels cannot be set here.
podLabels: {}
# A memory limit must leave room for NVML, which runs in a child of this pod.
resources:
  requests:
    cpu: 10m
    memory: 64Mi
