"""One small file for each model family, which says what differs. None of them imports torch."""
