"""The Container Device Interface: writing a spec, and keeping it fresh.

Our spec names device nodes and one hook, and no file of the driver. The hook plans at each start,
as the prestart hook does, so a driver upgrade leaves the spec as good as it was.
"""

KIND = "nvidia.com/gpu"
SPEC_DIRECTORIES = ("/etc/cdi", "/var/run/cdi")
# NVIDIA's own name: two files of one directory that name the same device would cancel it.
SPEC_PATH = "/var/run/cdi/nvidia.yaml"
