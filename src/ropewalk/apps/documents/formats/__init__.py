"""One reader for each kind of file. Each returns its `Block`s in reading order, or raises ValueError with the cause."""
