"""gpuhook's implementation. Every name in this package is internal.

The public interface is the programs: their flags, settings, exit codes and JSON output.
"""

__version__ = "0.2.0"
# The release of NVIDIA's toolkit whose interface gpuhook has.
TOOLKIT_VERSION = "1.20.0"
