"""Writing and reading eBPF device filters. Nothing here talks to the kernel."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from cgroups.rules import Rule

INSTRUCTION_SIZE = 8
KINDS = {"b": 1, "c": 2}
ACCESS = {"m": 1, "r": 2, "w": 4}
_ALL_ACCESS = 7
_WORD = 0xFFFFFFFF

_ALU32, _JMP, _JMP32, _ALU64 = 0x04, 0x05, 0x06, 0x07
_FROM_REGISTER = 0x08
_AND, _RSH, _MOV = 0x50, 0x70, 0xB0
_JA, _JEQ, _JSET, _JNE = 0x00, 0x10, 0x40, 0x50
_EXIT = 0x95
_LOAD_WORD = 0x61
_LOAD_SIZES = {_LOAD_WORD: 4, 0x69: 2, 0x71: 1}
_LAST_REGISTER = 9
# R1 holds the request, and is left alone for the code that follows ours.
_RESULT, _REQUEST, _KIND, _ACCESS, _MAJOR, _MINOR = range(6)


class UnreadableError(Exception):
    """The program does more than compare the request with constants, or was blinded."""


def access_mask(access: str) -> int:
    return sum(bit for letter, bit in ACCESS.items() if letter in access)


def _instruction(code: int, dst: int = 0, src: int = 0, offset: int = 0, imm: int = 0) -> bytes:
    return (code | dst << 8 | src << 12 | offset << 16 | imm << 32).to_bytes(8, "little")


def _verdict(allow: bool) -> bytes:
    return _instruction(_ALU64 | _MOV, _RESULT, imm=allow) + _instruction(_EXIT)


_PROLOGUE = b"".join(
    (
        _instruction(_LOAD_WORD, _KIND, _REQUEST),
        _instruction(_ALU32 | _AND, _KIND, imm=0xFFFF),
        _instruction(_LOAD_WORD, _ACCESS, _REQUEST),
        _instruction(_ALU32 | _RSH, _ACCESS, imm=16),
        _instruction(_LOAD_WORD, _MAJOR, _REQUEST, 4),
        _instruction(_LOAD_WORD, _MINOR, _REQUEST, 8),
    )
)


def _block(rule: Rule) -> bytes:
    """Return the rule's verdict if it matches, and otherwise go on to the next instruction."""
    mask = access_mask(rule.access)
    body = _verdict(rule.allow)
    if mask != _ALL_ACCESS and not rule.allow:
        # A denial matches when any of the access asked for is in it.
        skip = _instruction(_JMP | _JA, offset=2)
        body = _instruction(_JMP | _JSET, _ACCESS, offset=1, imm=mask) + skip + body
    tests = [
        (_JSET, _ACCESS, _ALL_ACCESS & ~mask if rule.allow and mask != _ALL_ACCESS else None),
        (_JNE, _MINOR, rule.minor),
        (_JNE, _MAJOR, rule.major),
        (_JNE, _KIND, KINDS.get(rule.kind)),
    ]
    for jump, register, value in tests:
        if value is not None:
            past_body = len(body) // INSTRUCTION_SIZE
            body = _instruction(_JMP | jump, register, offset=past_body, imm=value) + body
    return body


def prepend(rules: Sequence[Rule], program: bytes) -> bytes:
    """A program that asks `rules` first, in order, and then `program`."""
    code = [_PROLOGUE]
    for rule in rules:
        code.append(_block(rule))
        if code[-1] == _verdict(rule.allow):
            return b"".join(code)  # The verifier refuses code that cannot be reached.
    return b"".join(code) + program


def from_policy(policy: Sequence[Rule]) -> bytes:
    """A program for an OCI device list: the last rule that matches wins, and the rest is denied."""
    return prepend(policy[::-1], _verdict(False))


class Program:
    """A filter read back from the kernel, which can be asked what it would answer."""

    def __init__(self, code: bytes) -> None:
        if not code or len(code) % INSTRUCTION_SIZE:
            raise UnreadableError
        self._steps = [
            (word & 0xFF, word >> 8 & 0xF, word >> 12 & 0xF, word >> 16 & 0xFFFF, word >> 32)
            for word in memoryview(code).cast("q").tolist()
        ]
        for code_byte, dst, src, offset, _ in self._steps:
            backwards = offset >= 0x8000
            if code_byte not in _KNOWN_CODES or max(dst, src) > _LAST_REGISTER or backwards:
                raise UnreadableError

    def allows(self, rule: Rule) -> bool:
        """Whether one request for all of the rule's access would succeed."""
        fields = (access_mask(rule.access) << 16 | KINDS[rule.kind], rule.major, rule.minor)
        request = b"".join((field or 0).to_bytes(4, "little") for field in fields)
        registers = [0] * (_LAST_REGISTER + 1)
        position = 0
        while position < len(self._steps):
            code, dst, src, offset, imm = self._steps[position]
            position += 1
            if code == _EXIT:
                return bool(registers[_RESULT] & 1)
            if code in _LOAD_SIZES:
                loaded = request[offset : offset + _LOAD_SIZES[code]]
                registers[dst] = int.from_bytes(loaded, "little")
                continue
            left = registers[dst]
            right = registers[src] if code & _FROM_REGISTER else imm
            if code & 7 in (_ALU32, _JMP32):
                left, right = left & _WORD, right & _WORD
            if code & 7 in (_JMP, _JMP32):
                position += offset if _is_taken(code & 0xF0, left, right) else 0
            else:
                registers[dst] = _compute(code & 0xF0, left, right)
        raise UnreadableError


def _is_taken(jump: int, left: int, right: int) -> bool:
    if jump == _JSET:
        return bool(left & right)
    return jump == _JA or (left == right) == (jump == _JEQ)


def _compute(operation: int, left: int, right: int) -> int:
    if operation == _MOV:
        return right
    return left & right if operation == _AND else left >> (right & 63)


_KNOWN_CODES = {
    _EXIT,
    _JMP | _JA,
    *_LOAD_SIZES,
    *(
        kind | source | operation
        for kinds, operations in (
            ((_ALU32, _ALU64), (_AND, _RSH, _MOV)),
            ((_JMP, _JMP32), (_JEQ, _JSET, _JNE)),
        )
        for kind in kinds
        for operation in operations
        for source in (0, _FROM_REGISTER)
    ),
}
