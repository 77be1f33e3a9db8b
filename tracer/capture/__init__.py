"""Running a model's Python on stand-in tensors, and recording what it does."""
