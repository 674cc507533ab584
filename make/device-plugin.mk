.PHONY: test-device-plugin bench-device-plugin

test-kubernetes: test-device-plugin

test-device-plugin: image ## Run every scene of the device plugin, with the slow ones
	$(LAB) setup
	$(LAB) test --slow tests/system/test_kubernetes_device_plugin.py tests/system/test_device_plugin.py

bench-device-plugin: image ## Measure the memory and CPU of an idle device plugin
	$(LAB) setup
	$(LAB) run v2-systemd --parts kubernetes containerd -- $(PYTHON) -m tests.lab.kube_plugin
