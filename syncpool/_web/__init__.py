"""What Flask and Django do alike with a request."""
