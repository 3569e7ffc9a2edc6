"""The Triton and Gluon kernels. Their references in plain torch are in the tests."""
