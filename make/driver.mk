.PHONY: test-driver-slow

test-driver-slow: $(BUNDLE) ## Time starts and the doctor with a hung NVML and default settings
	$(LAB) test --slow --lab v2 -s -k default \
		tests/system/test_driver_nvml.py tests/system/test_driver_doctor.py
