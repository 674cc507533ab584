apiVersion: v2
name: gpuhook
description: Puts NVIDIA GPUs into pods and keeps them there
type: application
version: 0.2.0
appVersion: "0.2.0"
# For policy/v1 evictions.
kubeVersion: ">=1.22.0-0"
