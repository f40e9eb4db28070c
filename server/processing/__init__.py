"""The request validation, tokenization and output processing that the HTTP and Python APIs share."""
