"""The Triton kernels of `msa_prefill` and `msa_decode`."""
