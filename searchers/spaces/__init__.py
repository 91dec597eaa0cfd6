"""Search spaces: their definition, validation, sampling and comparison."""
