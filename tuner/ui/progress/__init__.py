"""What a fit displays: a live view in a terminal or notebook, plain lines elsewhere, and a final summary."""
