"""The operator sets that the installed onnx defines."""

from collections.abc import Mapping

import onnx

from sardonyx.errors import UnsupportedError

#: The newest version of each standard domain.
NEWEST: Mapping[str, int] = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}


def check_opsets(opsets: Mapping[str, int]) -> None:
    for domain, version in opsets.items():
        if version > NEWEST.get(domain, version):
            raise UnsupportedError(
                f"the model needs opset {version} of {domain or 'ai.onnx'}, "
                f"but the newest supported is {NEWEST[domain]}"
            )
