"""Imports gpuhook's own frozen modules directly. The locks, finders and specs that importlib has
for each would cost a start as much as all its reading of the image."""

import _frozen_importlib
import _imp
import sys

# The interpreter calls it for each module that is not yet in sys.modules.
_find_and_load = _frozen_importlib._find_and_load


def _import(name, importer):
    if name == "threading":  # From now on the locks matter.
        _frozen_importlib._find_and_load = _find_and_load
    frozen = name.startswith(("hook", "cgroups")) and _imp.find_frozen(name)
    if not frozen:
        return _find_and_load(name, importer)
    parent, _, child = name.rpartition(".")
    if parent and parent not in sys.modules:
        importer(parent)
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = type(sys)(name)
    _, is_package, _ = frozen
    if is_package:
        module.__path__ = [f"{sys.path[0]}/{name.replace('.', '/')}"]
    try:
        exec(_imp.get_frozen_object(name), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


_frozen_importlib._find_and_load = _import
