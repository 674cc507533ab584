"""The bundle's `__main__`."""

import gc
import sys

sys.frozen = True
# A start makes no garbage worth collecting. The commands that run for long turn this back on.
gc.disable()

from hook.main import main  # noqa: E402

main()
