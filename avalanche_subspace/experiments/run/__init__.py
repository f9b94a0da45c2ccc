"""One run: building it, training it, saving it and recording it."""
