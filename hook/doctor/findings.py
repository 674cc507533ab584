"""What a check reports."""

from hook.record import Record

# A problem stops or harms GPU containers. "unknown" is for what this user may not look at.
OK, WARNING, PROBLEM, UNKNOWN = "ok", "warning", "problem", "unknown"
AS_ROOT = "sudo gpuhook doctor"


class Finding(Record):
    check: str
    status: str
    message: str
    remedy: str | None = None
