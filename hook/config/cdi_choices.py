"""What an administrator has told NVIDIA's refresh service to put in the host's CDI spec."""

import os
import shlex

from hook import files
from hook.config import cdi_specs, parse
from hook.errors import ConfigError

_PREFIX = "NVIDIA_CTK_CDI_GENERATE_"


def read() -> dict[str, tuple[str, ...]]:
    """By the variable's name without its prefix. Empty where there is no such file."""
    path = cdi_specs.NVIDIA_CHOICES
    if not os.path.lexists(path):
        return {}
    variables = {}
    try:
        for line in parse.decode(files.read(path, files.MIB), path).split("\n"):
            name, _, value = line.strip().removeprefix("export ").partition("=")
            if name.startswith(_PREFIX):
                words = " ".join(shlex.split(value, comments=True)).replace(",", " ").split()
                variables[name.strip().removeprefix(_PREFIX)] = tuple(words)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path} ({error})", "mend or remove it") from None
    return {name: words for name, words in variables.items() if words}
