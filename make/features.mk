.PHONY: test-features

test-features: $(BUNDLE) ## Run every test of images and GPU features, also as on Linux 4.18
	$(LAB) test --slow tests/system/test_features_*.py
