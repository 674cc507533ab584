"""A device rule, as the kernel and the OCI spec see it."""

from __future__ import annotations

_MAX_NUMBER = 2**31 - 1


class CgroupError(OSError):
    """A cgroup could not be found, read or changed."""


class Rule:
    """`kind` is "c", "b" or "a" (both). A major or minor of None matches every number."""

    __slots__ = ("access", "allow", "kind", "major", "minor")

    def __init__(
        self,
        kind: str,
        major: int | None,
        minor: int | None,
        access: str = "rw",
        allow: bool = True,
    ) -> None:
        numbers_fit = all(
            number is None or (type(number) is int and 0 <= number <= _MAX_NUMBER)
            for number in (major, minor)
        )
        access_fits = isinstance(access, str) and not access.strip("rwm")
        if not (kind in ("a", "b", "c") and numbers_fit and access_fits):
            raise ValueError(f"not a device rule: {kind!r} {major!r}:{minor!r} {access!r}")
        self.kind = kind
        self.major = major
        self.minor = minor
        self.access = access
        self.allow = allow

    def is_one_device(self) -> bool:
        return self.kind != "a" and self.major is not None and self.minor is not None

    def __str__(self) -> str:
        """As cgroup v1 spells it."""
        major, minor = ("*" if number is None else number for number in (self.major, self.minor))
        return f"{self.kind} {major}:{minor} {self.access}"

    def __repr__(self) -> str:
        return f"<{'allow' if self.allow else 'deny'} {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))
