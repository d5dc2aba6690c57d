"""The routes of embedding models and classifiers, one file for each dialect."""
