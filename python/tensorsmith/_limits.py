class Limits:
    """Bounds on what a file may make a load do. Assign to them to change them.

    max_depth: how deeply objects may nest.
    max_inflation: how many times its compressed size an archive may inflate to, beyond 256 MiB
        of tensor data, 32 MiB of NumPy arrays in a pickle, or 1 MiB of other pickle.
    max_expansion: how many items may be copied, hashed or named for each byte of pickle, beyond
        half a million. Shared references could otherwise make a small file take for ever.
    """

    __slots__ = ("max_depth", "max_expansion", "max_inflation")

    def __init__(self) -> None:
        self.max_depth = 240
        self.max_inflation = 100
        self.max_expansion = 16


limits = Limits()
