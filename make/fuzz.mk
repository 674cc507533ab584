FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= cache elf request requirement

.PHONY: fuzz

# A finding is left in build/fuzz/. Keep it as a test, beside the others of that parser.
fuzz: $(NATIVE) ## Fuzz the parsers of untrusted input, for FUZZ_SECONDS each
	$(PYTHON) -m pip install --quiet atheris
	set -e; for target in $(FUZZ_TARGETS); do \
		$(PYTHON) -m tests.fuzz $$target build/fuzz -max_total_time=$(FUZZ_SECONDS); \
	done
