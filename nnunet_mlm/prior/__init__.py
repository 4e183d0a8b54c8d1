"""The shape prior: its networks, their training and its file."""
