"""The Container Device Interface: writing a spec, keeping it fresh, and the hooks that specs call.

Our spec names device nodes and one hook, and no file of the driver. The hook plans at each start,
as the prestart hook does, so a driver upgrade leaves the spec as good as it was.
"""

KIND = "nvidia.com/gpu"
SPEC_DIRECTORIES = ("/etc/cdi", "/var/run/cdi")
# NVIDIA's own name: two files of one directory that name the same device would cancel it.
SPEC_PATH = "/var/run/cdi/nvidia.yaml"
# A device's edits set <this><node's name> to the identity of what that node stood for.
IDENTITY_PREFIX = "GPUHOOK_CDI_"
INJECT_VERB = "inject"


def identity_variable(node_path: str) -> str:
    return IDENTITY_PREFIX + node_path.rpartition("/")[2].replace("-", "_").upper()
