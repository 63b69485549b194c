"""Using a trained model: captioning, evaluation and export."""
