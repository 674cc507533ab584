"""The driver's files: which capabilities each serves, and where programs expect it."""

from hook.architecture import NATIVE


def _nvidia(*names: str) -> tuple[str, ...]:
    return tuple(f"libnvidia-{name}" for name in names)


# Libraries that are named <stem>.so.<driver version>. One that is not listed goes to everyone,
# since each release brings new private libraries that the listed ones load.
LIBRARIES = {
    "utility": _nvidia("ml", "cfg", "nscq"),
    "compute": (
        *("libcuda", "libcudadebugger"),
        *_nvidia("opencl", "gpucomp", "ptxjitcompiler", "fatbinaryloader", "allocator"),
        *_nvidia("compiler", "pkcs11", "pkcs11-openssl3", "nvvm", "nvvm70", "tileiras"),
    ),
    "video": ("libvdpau_nvidia", "libnvcuvid", *_nvidia("encode", "opticalflow")),
    "graphics": (
        *("libGLX_nvidia", "libEGL_nvidia", "libGLESv2_nvidia", "libGLESv1_CM_nvidia"),
        *("libnvoptix", *_nvidia("eglcore", "glcore", "tls", "glsi", "fbc", "ifr", "rtcore")),
        *_nvidia("glvkspirv", "cbl", "gpucomp", "allocator", "api", "vulkan-producer", "present"),
        *_nvidia("egl-gbm", "egl-wayland", "egl-wayland2", "egl-xcb", "egl-xlib", "vksc-core"),
        *("libGL", "libEGL", "libGLESv2", "libGLESv1_CM"),  # From before glvnd.
    ),
    "display": ("libglxserver_nvidia", *_nvidia("gtk2", "gtk3", "wayland-client")),
    "ngx": _nvidia("ngx"),
}
# These have versions of their own, so their names do not tell which driver they belong to.
UNVERSIONED_LIBRARIES = _nvidia(
    "api", "nvvm70", "egl-gbm", "egl-wayland", "egl-wayland2", "egl-xcb", "egl-xlib"
)
# Names that programs open, besides the soname.
ALIASES = {
    **{
        stem: (f"{stem}.so",)
        for stem in (
            *("libcuda", "libnvcuvid", "libglxserver_nvidia"),
            *_nvidia("ml", "encode", "opticalflow", "vulkan-producer"),
        )
    },
    "libGLX_nvidia": ("libGLX_indirect.so.0",),
}
# Where a loader of plug-ins looks. {lib} is the image's library directory.
PLUGIN_PATHS = {
    "libnvidia-allocator": ("{lib}/gbm/nvidia-drm_gbm.so",),
    "libvdpau_nvidia": ("{lib}/vdpau/libvdpau_nvidia.so.1",),
    "libglxserver_nvidia": ("{xorg}/extensions/libglxserver_nvidia.so",),
}
XORG_DRIVER = "nvidia_drv.so"

PROGRAMS = {
    "utility": (
        *("nvidia-smi", "nvidia-debugdump", "nvidia-persistenced", "nv-fabricmanager"),
        *("nvidia-imex", "nvidia-imex-ctl"),
    ),
    "compute": ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server"),
    "display": ("nvidia-xconfig",),
}

# By the directory that they land in.
DATA_FILES = {
    "/etc": {
        "compute": ("OpenCL/vendors/nvidia.icd",),
        "graphics": (
            "vulkan/icd.d/nvidia_icd.json",
            f"vulkan/icd.d/nvidia_icd.{NATIVE.name}.json",
            "vulkan/icd.d/nvidia_layers.json",
            "vulkan/implicit_layer.d/nvidia_layers.json",
        ),
    },
    "/usr/share": {
        "graphics": (
            "glvnd/egl_vendor.d/10_nvidia.json",
            "egl/egl_external_platform.d/09_nvidia_wayland2.json",
            "egl/egl_external_platform.d/10_nvidia_wayland.json",
            "egl/egl_external_platform.d/15_nvidia_gbm.json",
            "egl/egl_external_platform.d/20_nvidia_xcb.json",
            "egl/egl_external_platform.d/20_nvidia_xlib.json",
            "nvidia/nvoptix.bin",
        ),
        "display": (
            "X11/xorg.conf.d/10-nvidia.conf",
            "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
        ),
    },
}


def capabilities_of(name: str, table: dict[str, tuple[str, ...]]) -> list[str]:
    return [capability for capability, names in table.items() if name in names]
