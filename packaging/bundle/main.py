"""The bundle's `__main__`."""

import gc
import sys

import quick_import  # noqa: F401

sys.frozen = True
# A start makes no garbage worth collecting. The commands that run for long turn this back on.
gc.disable()

from hook.main import main  # noqa: E402

main()
