"""An experiment on disk: its directory, its journal, and the files of its trials."""
