"""Plans a study and makes its runs, with the built-in trainer or with another."""
