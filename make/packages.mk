RPM_TOOLS := $(CACHE)/rpm-tools

.PHONY: packages test-engines

packages: $(BUNDLES) ## Build a deb, an rpm and a tarball in dist/ (ARCH=...)
	@command -v dpkg-deb >/dev/null || { echo "make packages needs dpkg-deb: install dpkg" >&2; exit 1; }
	command -v rpmbuild >/dev/null || packaging/conda-env.sh $(RPM_TOOLS) rpm-tools
	PATH="$$PATH:$(RPM_TOOLS)/bin" $(PYTHON) -B packaging/packages/build.py $(ARCHES:%=--arch=%)

test-engines: $(BUNDLE) ## Run every test with real engines and packages, old and new
	$(LAB) setup
	$(LAB) test --slow $(wildcard $(addprefix tests/system/test_,engines* cdi* packages*))
