"""From a model's files to its markers, EOS set and compiled table. Internal."""
