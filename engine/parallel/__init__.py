"""One engine over several ranks: their processes, what they tell each other, and how they end."""
