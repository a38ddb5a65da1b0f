"""Files and folders behind fsspec URIs."""
