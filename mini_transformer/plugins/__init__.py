"""A user's own parts: the registry, finding their code, and the snapshot of it that a run keeps."""
