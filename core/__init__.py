"""The nouns that every other folder shares. Nothing here imports torch when it loads."""
