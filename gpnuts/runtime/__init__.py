"""What gpnuts needs of the process that it runs in, taken without disturbing other threads."""
