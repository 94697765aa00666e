"""One module for each section of the console. Its templates have the same name."""
