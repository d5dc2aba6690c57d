"""The engine of embedding models and classifiers. Each text takes one pass, so there is no key/value cache."""
