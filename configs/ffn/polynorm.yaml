# A learned mix of normalised powers of up(x).
name: polynorm
