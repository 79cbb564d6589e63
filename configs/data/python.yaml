# With neither a path nor a Hub id, the text is the running interpreter's standard library.
hub: null
