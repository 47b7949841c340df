"""Reading the files that people give us, and writing our own safely."""
