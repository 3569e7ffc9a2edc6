# `warm`, `check` and the replicas all read this file, so they agree. See docs/configuration.md.
max_batch_size: 256
max_seq_len: 8192
# Below the 60 s that a container gets to stop.
drain_timeout_s: 45
