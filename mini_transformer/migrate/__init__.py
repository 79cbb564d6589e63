"""Opens what an earlier format stored in today's terms. Nothing outside this folder knows how formats differ."""
