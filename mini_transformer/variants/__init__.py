"""A user's own FFNs: the registry, finding their code, and the snapshot of it that a run keeps."""
