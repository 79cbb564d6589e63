"""Files as text, rows and JSON values. Corpora and logs are both read through here."""
