"""The variables that stand in for nvidia-ctk's flags. A flag wins over its variable."""

from typing import Any

import click

_GENERATE = {
    "--config-search-path": "CONFIG_SEARCH_PATHS",
    "--library-search-path": "LIBRARY_SEARCH_PATHS",
    "--ldconfig-path": "LDCONFIG_PATH",
    "--format": "OUTPUT_FORMAT",
    "--mode": "MODE",
    "--device-name-strategy": "DEVICE_NAME_STRATEGIES",
    "--device-id": "DEVICE_IDS",
    "--no-all-device": "NO_ALL_DEVICE",
    "--vendor": "VENDOR",
    "--class": "CLASS",
    "--csv.file": "CSV_FILES",
    "--csv.ignore-pattern": "CSV_IGNORE_PATTERNS",
    "--csv.compat-container-root": "CSV_CONTAINER_COMPAT_ROOT",
    "--disable-hook": "DISABLED_HOOKS",
    "--enable-hook": "ENABLED_HOOKS",
    "--feature-flag": "FEATURE_FLAGS",
}
# By verb and flag. Of several variables, the first that is set counts.
VARIABLES = {
    "": {"--config": "NVIDIA_CTK_CONFIG"},
    "cdi list": {"--spec-dir": "NVIDIA_CTK_CDI_SPEC_DIRS"},
    "cdi generate": {
        "--output": "NVIDIA_CTK_CDI_OUTPUT_FILE_PATH",
        "--nvidia-cdi-hook-path": "NVIDIA_CTK_CDI_HOOK_PATH",
        "--driver-root": "NVIDIA_CTK_DRIVER_ROOT",
        "--dev-root": "NVIDIA_CTK_DEV_ROOT",
        **{flag: f"NVIDIA_CTK_CDI_GENERATE_{name}" for flag, name in _GENERATE.items()},
    },
    "system create-device-nodes": {
        "--driver-root": "ROOT NVIDIA_DRIVER_ROOT DRIVER_ROOT",
        "--dev-root": "NVIDIA_DEV_ROOT DEV_ROOT",
        "--dry-run": "DRY_RUN",
    },
    "system create-dev-char-symlinks": {
        "--dev-char-path": "DEV_CHAR_PATH",
        "--driver-root": "NVIDIA_DRIVER_ROOT DRIVER_ROOT",
        "--create-all": "CREATE_ALL",
        "--load-kernel-modules": "LOAD_KERNEL_MODULES",
        "--create-device-nodes": "CREATE_DEVICE_NODES",
        "--dry-run": "DRY_RUN",
    },
}


def attach(program: click.Group) -> None:
    for verb, variables in VARIABLES.items():
        command: Any = program
        for word in verb.split():
            command = command.commands[word]
        options = {flag: option for option in command.params for flag in option.opts}
        for flag, names in variables.items():
            options[flag].envvar = names.split()
