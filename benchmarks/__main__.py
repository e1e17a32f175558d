import os
import sys

# These would hold OpenBLAS to another processor's kernels, and it reads them when NumPy is imported.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

from benchmarks.command import main  # noqa: E402

sys.exit(main())
