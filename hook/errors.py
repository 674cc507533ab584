"""The errors that users see, and the quoting that keeps a stranger's text inert in them."""

from __future__ import annotations

QUOTE_LIMIT = 120


class GpuhookError(Exception):
    """A failure, with its cause and the next step.

    `stage` uses nvidia-container-cli's words, so that people find what they search for.
    """

    stage = ""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    @property
    def message(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause

    def __str__(self) -> str:
        return f"{self.stage} error: {self.message}" if self.stage else self.message


class InputError(GpuhookError):
    stage = "input"


class ConfigError(GpuhookError):
    stage = "config"


class DeviceError(GpuhookError):
    stage = "device"


class RequirementError(GpuhookError):
    stage = "requirement"


class ContainerError(GpuhookError):
    stage = "container"


class UnavailableError(GpuhookError):
    """The host cannot serve a sound request now. `on-unavailable` decides what follows."""

    stage = "driver"


def printable(text: str) -> str:
    """Escape whatever a terminal or a log parser would act on, newlines included."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(value: object) -> str:
    """Show a value from outside: escaped, and cut to a readable length."""
    if isinstance(value, str):
        return repr(value[:QUOTE_LIMIT]) + ("..." if len(value) > QUOTE_LIMIT else "")
    return printable(repr(value)[:QUOTE_LIMIT])


def describe(error: BaseException) -> str:
    """One line for any exception."""
    if isinstance(error, GpuhookError):
        return printable(str(error))
    if isinstance(error, OSError):
        subject = f"{error.filename}: " if error.filename is not None else ""
        return printable(f"{subject}{error.strerror or error}")
    return printable(
        f"internal error ({type(error).__name__}: {error}); "
        "please report it, with the output of a run under GPUHOOK_TRACEBACK=1"
    )
