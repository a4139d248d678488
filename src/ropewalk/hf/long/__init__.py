"""Reading past the trained length: extending a model, filling and trimming its cache, and measuring it."""
