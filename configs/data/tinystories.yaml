hub: roneneldan/TinyStories
max_tokens: 100_000_000
test_fraction: 0.005
