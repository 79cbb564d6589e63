"""One run: deciding it, finding its folder, training it, and loading it again."""
