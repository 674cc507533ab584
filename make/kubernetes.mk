IMAGE := dist/gpuhook-image.tar
CHOSEN_IMAGE := $(if $(word 2,$(DISTS)),dist/all,$(DISTS))/gpuhook-image.tar
IMAGE_SOURCES := $(wildcard packaging/image/*.py packaging/image/*.sh)
KUBERNETES_TESTS := $(wildcard tests/system/test_kubernetes_*.py) tests/system/test_watch.py

.PHONY: image test-kubernetes bench-watch

image: $(CHOSEN_IMAGE) ## Build dist/gpuhook-image.tar, for Kubernetes (ARCH=...)

$(IMAGE): $(BUNDLE) $(IMAGE_SOURCES)
	$(PYTHON) -B packaging/image/build.py $@

ifneq ($(CHOSEN_IMAGE),$(IMAGE))
$(CHOSEN_IMAGE): $(BUNDLES) $(IMAGE_SOURCES)
	$(PYTHON) -B packaging/image/build.py $@ $(ARCHES:%=--arch=%)
endif

test-system: $(IMAGE)

test-kubernetes: $(IMAGE) ## Run every Kubernetes scene, with the slow ones in a QEMU guest
	$(LAB) setup
	$(LAB) test $(KUBERNETES_TESTS)
	$(LAB) run v2 --parts guest kernel-module driver-535 kubernetes containerd -- \
		$(PYTHON) -m tests.lab.kube_guest $(KUBERNETES_TESTS)

bench-watch: $(BUNDLE) ## Measure the memory and CPU of an idle `gpuhook watch`
	$(LAB) run v2 -- $(PYTHON) -m tests.lab.kube_watch
