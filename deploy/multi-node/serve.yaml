# A stage on each machine, so that only activations cross the network. See docs/parallel.md.
tensor_parallel_size: 8
pipeline_parallel_size: 2
max_batch_size: 256
max_seq_len: 8192
# torchrun kills its workers 30 s after a signal.
drain_timeout_s: 20
