"""Running a plan: machine code and its cache, threads, and memory."""
