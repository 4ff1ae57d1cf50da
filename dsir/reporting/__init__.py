"""The figures and pages of reports, on selections and on mixtures."""
