from sardonyx.devices.reference.interpreter import ReferenceDevice
from sardonyx.ops.registry import Registry


class CpuDevice(ReferenceDevice):
    def __init__(self, registry: Registry, threads: int | None) -> None:
        super().__init__(registry)
