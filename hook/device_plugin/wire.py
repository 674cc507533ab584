"""The messages of the kubelet's device plugin API, v1beta1, as far as gpuhook uses them."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

VERSION = "v1beta1"
REGISTER = f"/{VERSION}.Registration/Register"
SERVICE = f"/{VERSION}.DevicePlugin"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bool": _Field.TYPE_BOOL,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
}
# Each field's type, in the order of the fields' numbers. [] is a list, and None a number unused.
_MESSAGES: dict[str, dict[str, str | None]] = {
    "Empty": {},
    "Options": {"pre_start_required": "bool", "get_preferred_allocation_available": "bool"},
    "Registration": {
        "version": "string",
        "endpoint": "string",
        "resource_name": "string",
        "options": "Options",
    },
    "NumaNode": {"id": "int64"},
    "Topology": {"nodes": "[]NumaNode"},
    "Device": {"id": "string", "health": "string", "topology": "Topology"},
    "DeviceList": {"devices": "[]Device"},
    "Choice": {"available": "[]string", "required": "[]string", "size": "int32"},
    "Choices": {"containers": "[]Choice"},
    "Ids": {"ids": "[]string"},
    # Both the answer to GetPreferredAllocation and the question of Allocate.
    "IdLists": {"containers": "[]Ids"},
    "Mount": {"container_path": "string", "host_path": "string"},
    "CdiDevice": {"name": "string"},
    "Allocation": {
        "envs": "map",
        "mounts": "[]Mount",
        "devices": None,
        "annotations": "map",
        "cdi_devices": "[]CdiDevice",
    },
    "Allocations": {"containers": "[]Allocation"},
}


def _describe(message: descriptor_pb2.DescriptorProto, fields: dict[str, str | None]) -> None:
    for number, (name, kind) in enumerate(fields.items(), 1):
        if kind is None:
            continue
        is_list, item = kind.startswith("[]") or kind == "map", kind.removeprefix("[]")
        if kind == "map":
            item = f"{name.title()}Entry"
            entry = message.nested_type.add(name=item, options={"map_entry": True})
            _describe(entry, {"key": "string", "value": "string"})
        message.field.add(
            name=name,
            number=number,
            label=_Field.LABEL_REPEATED if is_list else _Field.LABEL_OPTIONAL,
            type=_SCALARS.get(item, _Field.TYPE_MESSAGE),
            type_name=None if item in _SCALARS else item,
        )


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name=VERSION, package=VERSION, syntax="proto3")
    for name, fields in _MESSAGES.items():
        _describe(file.message_type.add(name=name), fields)
    pool = descriptor_pool.DescriptorPool()
    described = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
    return {name: message_factory.GetMessageClass(described[name]) for name in _MESSAGES}


_CLASSES = _classes()
Empty = _CLASSES["Empty"]
Options = _CLASSES["Options"]
Registration = _CLASSES["Registration"]
DeviceList = _CLASSES["DeviceList"]
Choices = _CLASSES["Choices"]
IdLists = _CLASSES["IdLists"]
Allocations = _CLASSES["Allocations"]
