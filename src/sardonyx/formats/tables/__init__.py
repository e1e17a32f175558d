"""Tables, in files and in memory: their rows, the inputs that their columns feed, and tables of results."""
