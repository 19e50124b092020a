"""Where each trainable tensor lies in the flat vector that the rest of veilfed works on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorSlot:
    """One trainable tensor: `vector[start:stop].reshape(shape)`."""

    name: str
    shape: tuple[int, ...]
    start: int
    stop: int
    is_norm: bool = False

    @property
    def layer(self) -> str:
        """The name of the module that owns the tensor."""
        return self.name.rpartition(".")[0]


Layout = tuple[TensorSlot, ...]
