"""Fork servers, and the workers that they start."""
