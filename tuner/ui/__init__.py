"""What users see: the progress display, the command line and the HTML report."""
