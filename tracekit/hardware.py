"""What is known of GPUs and of element types."""

import msgspec


class Device(msgspec.Struct, frozen=True):
    """A GPU as its trace describes it. The name can be empty on ROCm."""

    name: str = ""
    memory_bytes: int | None = None
    processors: int | None = None
    capability: str | None = None


_ELEMENT_BYTES = {
    1: "bool byte char int8 uint8 signedchar unsignedchar",
    2: "half bfloat16 float16 short shortint int16 uint16",
    4: "float float32 int int32 uint32 unsignedint",
    8: "double float64 long longint int64 uint64 longunsignedint complexfloat",
}
_BYTES_OF = {name: size for size, names in _ELEMENT_BYTES.items() for name in names.split()}


def element_bytes(dtype: str) -> int | None:
    """The size of an element, by any of PyTorch's spellings of its type."""
    name = dtype.lower().removeprefix("c10::").removeprefix("torch.").replace(" ", "")
    return 1 if name.startswith(("float8", "float4")) else _BYTES_OF.get(name)
