"""The report on one or more runs: an HTML page, or its accuracy tables."""
