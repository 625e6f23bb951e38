"""Multi-label classification: any number of labels per image, each with an independent probability."""
