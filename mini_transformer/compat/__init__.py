"""What only an earlier release's folders and programs need."""
