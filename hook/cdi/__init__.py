"""The Container Device Interface: writing a spec, and keeping it fresh.

Our spec names device nodes and one hook, and no file of the driver. The hook plans at each start,
as the prestart hook does, so a driver upgrade leaves the spec as good as it was.
"""

from hook.config import cdi_specs, settings

KIND = settings.CDI_KIND
SPEC_DIRECTORIES = settings.CDI_DIRECTORIES
SPEC_PATH = cdi_specs.PUBLISHED
