"""Shapes as users write them: reading, checking against a model, and guessing."""
