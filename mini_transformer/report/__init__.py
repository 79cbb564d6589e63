"""Judges a stored study, and writes its tables, figures and page. It needs only the run folders."""
