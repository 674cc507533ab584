.PHONY: test-platforms arm64-products

test-platforms: $(BUNDLE) arm64-products ## Run the tests of arm64, Jetson and WSL2 hosts
	$(LAB) setup
	$(LAB) test --slow tests/system/test_platforms_*.py

# After the native bundle, which both would otherwise build at once.
arm64-products: $(BUNDLE)
	$(MAKE) packages image ARCH=arm64
	$(MAKE) image ARCH=all
