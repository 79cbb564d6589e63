"""The commands that work on what exists already: compare, diagnose, evaluate and export."""
