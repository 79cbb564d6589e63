hub: Skylion007/openwebtext
max_tokens: 100_000_000
val_fraction: 0.005
test_fraction: 0.005
