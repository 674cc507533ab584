"""`python -m tests.fuzz TARGET DIRECTORY [libFuzzer's flags]`. See `make fuzz`."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hook"]):
    from tests.fuzz import samples, targets

name, directory, *flags = sys.argv[1:]
corpus = Path(directory, name)
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(samples.seeds()[name]):
    (corpus / f"seed-{number}").write_bytes(seed)
limits = ["-timeout=10", "-rss_limit_mb=512", f"-artifact_prefix={directory}/{name}-"]
atheris.Setup([sys.argv[0], str(corpus), *limits, *flags], targets.TARGETS[name])
atheris.Fuzz()
