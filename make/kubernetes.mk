IMAGE := dist/gpuhook-image.tar
# The GPU Operator starts the image with a shell script.
IMAGE_SHELL := $(CACHE)/shell
KUBERNETES_TESTS := $(wildcard tests/system/test_kubernetes_*.py) tests/system/test_watch.py

.PHONY: image test-kubernetes bench-watch

image: $(IMAGE) ## Build dist/gpuhook-image.tar, for the GPU Operator and the Helm chart

$(IMAGE): $(BUNDLE) packaging/image/build.py
	packaging/conda-env.sh $(IMAGE_SHELL) bash coreutils
	$(PYTHON) -B packaging/image/build.py dist/gpuhook $(TOOLCHAIN)/$(ARCH)-conda-linux-gnu/sysroot \
		$(IMAGE_SHELL) $@

test-system: $(IMAGE)

test-kubernetes: $(IMAGE) ## Run every Kubernetes scene, with the slow ones in a QEMU guest
	$(LAB) setup
	$(LAB) test $(KUBERNETES_TESTS)
	$(LAB) run v2 --parts guest kernel-module driver-535 kubernetes containerd -- \
		$(PYTHON) -m tests.lab.kube_guest $(KUBERNETES_TESTS)

bench-watch: $(BUNDLE) ## Measure the memory and CPU of an idle `gpuhook watch`
	$(LAB) run v2 -- $(PYTHON) -m tests.lab.kube_watch
