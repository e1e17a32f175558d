"""What each operator means, by family. `operator.py` says what a definition consists of."""
