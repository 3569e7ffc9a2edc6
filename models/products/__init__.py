"""Matrix products over every weight format."""
