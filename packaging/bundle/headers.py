"""The launcher's generated headers, which keep its C in step with the Python source."""

import ast
import importlib.util
import json
import marshal
import sys
from collections.abc import Iterable
from pathlib import Path

from hook import config, oci, paths, programs
from hook.entry import finisher, runtime_args, shim

HERE = Path(__file__).parent
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


def names() -> str:
    needs_python = {"config", "version", "help", "usage"}
    lists: dict[str, Iterable[str]] = {
        "PROGRAM_NAMES": programs.NAMES,
        "HOOK_NAMES": programs.HOOK_NAMES,
        "SHIM_NAMES": programs.SHIM_NAMES,
        "CONFIG_NAMES": config.FILE_NAMES,
        "OTHER_CONFIGS": config.OTHER_FILES,
        "REQUEST_SIGNS": shim.SIGNS_OF_A_REQUEST,
        "CREATING_VERBS": runtime_args.CREATING_VERBS,
        "GLOBAL_OPTIONS": runtime_args.GLOBAL_OPTIONS,
        "GLOBAL_SWITCHES": sorted({*runtime_args.GLOBAL_SWITCHES} - needs_python),
        "CREATING_OPTIONS": sorted({*runtime_args.CREATING_OPTIONS} - needs_python),
        "CREATING_SWITCHES": sorted({*runtime_args.CREATING_SWITCHES} - needs_python),
    }
    constants = {
        "CONFIG_VARIABLE": config.PATH_VARIABLE,
        "DEFAULT_RUNTIMES": "\n".join(config.Config().runtimes),
        "DEFAULT_SIGNS": "\n".join(config.signs_of_a_request(config.Config())),
        "FALLBACK_PATH": programs.FALLBACK_PATH,
        "FINISHER_VARIABLE": finisher.VARIABLE,
        "FINGERPRINT_LIMIT": shim.FINGERPRINT_LIMIT,
        "RUN_DIR": paths.SYSTEM_RUN_DIR,
        "SHIM_FIELD": f'"{oci.SHIM_FIELD}"',
        "SPEC_LIMIT": oci.SIZE_LIMIT,
        "WRAPPED_LINK": programs.WRAPPED_LINK,
        "WRAPPED_VARIABLE": shim.WRAPPED_VARIABLE,
    }
    lines = [f"#define {name} {json.dumps(value)}" for name, value in constants.items()]
    for name, items in lists.items():
        values = "".join(f"{json.dumps(item)}, " for item in items)
        lines.append(f"#define {name} ((const char *const[]){{{values}NULL}})")
    return "\n".join(lines) + "\n"


def start_modules() -> list[str]:
    lines = (HERE / "start-modules.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def without_types(path: Path) -> ast.Module:
    """Annotations are strings that every start would load. A `Record` needs only their names."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.AnnAssign):
            node.annotation = ast.copy_location(ast.Constant(None), node.annotation)
        elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.test = ast.copy_location(ast.Constant(False), node.test)
    tree.body = [node for node in tree.body if getattr(node, "module", "") != "__future__"]
    return tree


def frozen() -> str:
    """Python finds a frozen module with no system call."""
    sources = {"__main__": HERE / "main.py", "quick_import": HERE / "quick_import.py"}
    for name in start_modules():
        spec = importlib.util.find_spec(name)
        if spec is None:
            sys.exit(f"start-modules.txt lists {name}, which does not exist")
        if spec.origin and spec.origin.endswith(".py"):
            sources[name] = Path(spec.origin)
    arrays, rows = [], []
    for number, (name, path) in enumerate(sources.items()):
        code = marshal.dumps(compile(without_types(path), f"<{name}>", "exec", optimize=2))
        arrays.append(
            f"static const unsigned char code{number}[] = {{{','.join(map(str, code))}}};"
        )
        rows.append(f'{{"{name}", code{number}, {len(code)}, {int(path.name == "__init__.py")}}},')
    return "\n".join(
        [
            f'#define LIBPYTHON "lib{PYTHON}.so.1.0"',
            f'#define EXTENSIONS_DIR "{PYTHON}/lib-dynload"',
            *arrays,
            "static const struct _frozen FROZEN_MODULES[] = {",
            *rows,
            # With no code, Python does without it. The bundle has no archive.
            '{"zipimport", NULL, 0, 0},',
            "{0}};\n",
        ]
    )
