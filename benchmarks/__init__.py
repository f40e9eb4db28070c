"""Performance measurements. They depend on the hardware, so the test suite does not run them."""
