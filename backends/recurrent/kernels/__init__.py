"""The Triton kernels of recurrent layers."""
