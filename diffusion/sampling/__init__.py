"""From a request for samples to text, pictures and arrays."""
