"""The `nestune` command."""
