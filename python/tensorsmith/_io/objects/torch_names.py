"""The names by which PyTorch's pickles know dtypes."""

from ..._types import DTYPES

STORAGE_CLASSES = {
    DTYPES[dtype]: f"{prefix}Storage"
    for dtype, prefix in {
        "float64": "Double",
        "float32": "Float",
        "float16": "Half",
        "bfloat16": "BFloat16",
        "int64": "Long",
        "int32": "Int",
        "int16": "Short",
        "int8": "Char",
        "uint8": "Byte",
        "bool": "Bool",
        "complex64": "ComplexFloat",
        "complex128": "ComplexDouble",
        "qint8": "QInt8",
        "quint8": "QUInt8",
        "qint32": "QInt32",
        "quint4x2": "QUInt4x2",
        "quint2x4": "QUInt2x4",
    }.items()
}

# The integers behind each quantized dtype, and how many values one of them packs.
QUANTIZED = {
    DTYPES["qint8"]: (DTYPES["int8"], 1),
    DTYPES["quint8"]: (DTYPES["uint8"], 1),
    DTYPES["qint32"]: (DTYPES["int32"], 1),
    DTYPES["quint4x2"]: (DTYPES["uint8"], 2),
    DTYPES["quint2x4"]: (DTYPES["uint8"], 4),
}

# A record of ours in a zip, which PyTorch ignores: the keys of storages that were NumPy arrays.
ARRAY_KEYS_RECORD = ".tensorsmith/ndarrays"
