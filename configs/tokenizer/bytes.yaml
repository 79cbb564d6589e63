kind: bytes
