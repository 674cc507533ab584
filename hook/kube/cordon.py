"""gpuhook's hold on a node: a cordon, and pauses of the GPU Operator's DaemonSets.

A change and the annotation that records it are one patch, conditional on the node being as it was
read. So whatever becomes of this process, the node itself says what there is to undo.
A file on the node repeats it, for when the API server cannot be asked.
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from hook import files, log
from hook.kube.api import Api, Call, Json, KubeError, Refusal

ANNOTATION = "gpuhook/cordon"
MARKER = "/var/lib/gpuhook/cordon.json"
FORMAT = 1
FIELD_MANAGER = "gpuhook"
# The operator leaves a label with this value alone, and its own driver manager restores it.
PAUSED = "paused-for-driver-upgrade"
OPERAND_PREFIX = "nvidia.com/gpu.deploy."
CONFLICT_PAUSE_SECONDS = 0.05


class Mark(NamedTuple):
    cordoned: bool = False
    paused: tuple[str, ...] = ()
    since: str = ""

    def encode(self, **more: str) -> str:
        """A user's own labels stand apart: format 1 allows only the operator's in `paused`."""
        operands = [label for label in self.paused if label.startswith(OPERAND_PREFIX)]
        fields = {"format": FORMAT, **more, **self._asdict(), "paused": operands}
        if custom := [label for label in self.paused if label not in operands]:
            fields["paused_custom"] = custom
        return json.dumps(fields)


def paused_value(value: str) -> str:
    """As NVIDIA's driver manager writes it, so that either can restore what the other paused."""
    if value in ("", "false") or is_paused(value):
        return value
    return PAUSED if value == "true" else f"{value}_{PAUSED}"


def is_paused(value: str) -> bool:
    return value == PAUSED or value.endswith(f"_{PAUSED}")


def resumed_value(value: str) -> str:
    return "true" if value == PAUSED else value.removesuffix(f"_{PAUSED}")


def parse_mark(text: str) -> Mark | None:
    """None for what this release did not write, which is then not its to undo."""
    try:
        fields = json.loads(text)
        mark = Mark(fields["cordoned"] is True, tuple(fields["paused"]), str(fields["since"]))
        if fields["format"] != FORMAT or not all(
            key.startswith(OPERAND_PREFIX) for key in mark.paused
        ):
            return None
        return mark._replace(paused=(*mark.paused, *map(str, fields.get("paused_custom", ()))))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def mark_of(node: Json) -> Mark | None:
    return parse_mark(node["metadata"].get("annotations", {}).get(ANNOTATION, ""))


def is_ours(node: Json) -> bool:
    """Someone may have lifted our cordon and set theirs: the server knows who wrote the field."""
    mark = mark_of(node)
    writers = {
        entry.get("manager")
        for entry in node["metadata"].get("managedFields", [])
        if "f:unschedulable" in entry.get("fieldsV1", {}).get("f:spec", {})
    }
    return bool(mark and mark.cordoned and _is_cordoned(node) and writers <= {FIELD_MANAGER})


def remembered() -> tuple[str, Mark] | None:
    """The node that may still bear a change of ours, and that change."""
    document = files.read_document(MARKER, FORMAT) or {}
    mark = parse_mark(json.dumps(document))
    return (str(document.get("node")), mark) if mark else None


def left_behind(node: str, mark: Mark, why: str) -> str:
    """What may be left on the node, and how to undo it."""
    if mark.cordoned:
        state = "be cordoned"
    else:
        state = "have paused labels" if mark.paused else f"have the annotation {ANNOTATION}"
    message = f"node {node} may still {state} ({why}). The next run with --evict undoes that"
    commands = _undoing(node, mark)
    return f"{message}; by hand, use {commands}" if commands else message


def _undoing(node: str, mark: Mark) -> str:
    commands = [f"`kubectl uncordon {node}`"] if mark.cordoned else []
    if mark.paused:
        labels = " ".join(
            f"{label}={'true' if label.startswith(OPERAND_PREFIX) else 'ITS_OLD_VALUE'}"
            for label in mark.paused
        )
        commands.append(f"`kubectl label --overwrite node {node} {labels}`")
    return " and ".join(commands)


def _standing(node: Json) -> Mark:
    """The part of the node's mark that is still in force."""
    mark = mark_of(node) or Mark()
    labels = node["metadata"].get("labels", {})
    paused = tuple(label for label in mark.paused if is_paused(labels.get(label, "")))
    return Mark(is_ours(node), paused, mark.since)


def _is_cordoned(node: Json) -> bool:
    return bool(node.get("spec", {}).get("unschedulable"))


class Cordon:
    """`require_own_node` takes a deadline, and raises if `node` is known to be another machine."""

    def __init__(self, api: Api, node: str, require_own_node: Callable[[float], None]) -> None:
        self._api = api
        self._node = node
        self._require_own_node = require_own_node
        # Whether the node may bear a change of ours.
        self.touched = False
        # The node's version under a patch that got no answer, and so may yet be applied.
        self._in_doubt = ""
        # What may be in force, as far as this run knows.
        self.standing = Mark()

    def look(self, deadline: float) -> Json:
        """Make sure that the node exists, and take over what an earlier run left on it."""
        return self._update(lambda _: None, deadline)

    def set(self, deadline: float) -> bool:
        """True if the cordon is ours, False if someone else's was there."""

        def change(node: Json) -> Json | None:
            if _is_cordoned(node):
                return None
            mark = (mark_of(node) or Mark())._replace(cordoned=True, since=log.timestamp())
            return {
                "metadata": {"annotations": {ANNOTATION: mark.encode()}},
                "spec": {"unschedulable": True},
            }

        return is_ours(self._update(change, deadline))

    def pause(self, labels: Collection[str], deadline: float, take_over: bool = False) -> None:
        """Keep the DaemonSets that select on these labels off this node.

        One that someone else has paused stays theirs to restore, unless `take_over`.
        """

        def change(node: Json) -> Json | None:
            now = node["metadata"].get("labels", {})
            mark = mark_of(node) or Mark(since=log.timestamp())
            wanted = {label: paused_value(now[label]) for label in labels if label in now}
            changed = {
                label: value
                for label, value in wanted.items()
                if value != now[label]
                or (take_over and is_paused(value) and label not in mark.paused)
            }
            if not changed:
                return None
            mark = mark._replace(paused=tuple(sorted({*mark.paused, *changed})))
            return {"metadata": {"annotations": {ANNOTATION: mark.encode()}, "labels": changed}}

        self._update(change, deadline)

    def label_for_good(self, label: str, value: str, deadline: float) -> None:
        """This is not recorded, and so never undone."""

        def change(node: Json) -> Json | None:
            is_set = node["metadata"].get("labels", {}).get(label) == value
            return None if is_set else {"metadata": {"labels": {label: value}}}

        self._update(change, deadline)

    def lift(self, deadline: float, retry: bool = True) -> Mark:
        """Undo what this run or an earlier one did, and return what that was."""
        undone = Mark()

        def change(node: Json) -> Json | None:
            nonlocal undone
            if mark_of(node) is None:
                if node["metadata"]["resourceVersion"] != self._in_doubt:
                    return None
                # Any write moves the version on, and so voids the patch that is still on its way.
                return {"metadata": {"annotations": {ANNOTATION: Mark().encode()}}}
            undone = _standing(node)
            metadata: Json = {"annotations": {ANNOTATION: None}}
            if undone.paused:
                now = node["metadata"]["labels"]
                metadata["labels"] = {label: resumed_value(now[label]) for label in undone.paused}
            return {
                "metadata": metadata,
                "spec": {"unschedulable": None} if undone.cordoned else {},
            }

        self._update(change, deadline, retry)
        self.touched = False
        return undone

    def _update(
        self, change: Callable[[Json], Json | None], deadline: float, retry: bool = True
    ) -> Json:
        """Patch the node until `change` has nothing more to ask, and return it."""
        node = self._read(deadline, retry)
        if mark_of(node) and not self.touched:
            # With no file here that says so, the mark may be that of a run on another machine.
            earlier = remembered()
            if not earlier or earlier[0] != self._node:
                self._require_own_node(deadline)
            self.touched = True
        while (patch := change(node)) is not None:
            version = node["metadata"]["resourceVersion"]
            patch["metadata"]["resourceVersion"] = version
            query = {"fieldManager": FIELD_MANAGER}
            call = Call("patch", "nodes", self._node, body=patch, query=query)
            before = self.touched, self._in_doubt
            self.touched, self._in_doubt = True, version
            self._expect(node, patch)
            try:
                node = self._api.send(call, deadline, retry)
            except Refusal as refusal:
                if refusal.code != 409:
                    # Unless an earlier attempt of this call went unanswered, nothing was changed.
                    self.touched, self._in_doubt = (True, version) if refusal.retried else before
                    if not refusal.retried:
                        self._remember(_standing(node))
                    raise
                if time.monotonic() >= deadline:
                    raise
                time.sleep(CONFLICT_PAUSE_SECONDS)
                node = self._read(deadline, retry)
            else:
                if node["metadata"]["resourceVersion"] == version:
                    raise KubeError(
                        f"the API server accepted a patch of node {self._node} and changed nothing",
                        "look for an admission webhook that undoes it",
                    )
        self._remember(_standing(node))
        return node

    def _expect(self, node: Json, patch: Json) -> None:
        """Until the answer comes, the node may be as it was or as the patch leaves it."""
        mark = _standing(node)
        labels = patch["metadata"].get("labels", {})
        paused = {*mark.paused, *(label for label in labels if is_paused(labels[label]))}
        cordoned = mark.cordoned or bool(patch.get("spec", {}).get("unschedulable"))
        self._remember(Mark(cordoned, tuple(sorted(paused)), mark.since))

    def _remember(self, mark: Mark) -> None:
        self.standing = mark
        earlier = remembered()
        if not (mark.cordoned or mark.paused):
            if earlier and earlier[0] == self._node:
                files.remove(MARKER)
        elif earlier != (self._node, mark):
            text = mark.encode(node=self._node)
            # The annotation is the record. Without this file, the next run only tries less hard.
            with contextlib.suppress(OSError):
                files.make_directories(os.path.dirname(MARKER))
                files.write_atomic(MARKER, text.encode(), durable=True)

    def _read(self, deadline: float, retry: bool) -> Json:
        try:
            return self._api.send(Call("get", "nodes", self._node), deadline, retry)
        except Refusal as refusal:
            if refusal.code == 404:
                raise KubeError(
                    f"the cluster at {self._api.server} has no node {self._node}",
                    "correct NODE_NAME",
                ) from None
            raise
