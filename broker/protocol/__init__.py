"""The messages of the broker's API, one module for each subject. They import nothing of the broker itself."""
