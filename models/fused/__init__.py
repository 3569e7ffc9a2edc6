"""Each target's ops, and the parts of its model that call them. Only that target imports its module."""
