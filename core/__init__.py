"""The nouns that every other folder shares. Only `tensors` and `collectives` import torch when they load."""
