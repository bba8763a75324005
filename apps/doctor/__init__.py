"""What `pumice doctor` runs: short kernels that cover each feature of a device, checked against the interpreter."""
