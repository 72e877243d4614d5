"""The base of layers that only hold the settings of a function."""

from gputensor.nn.module import Module


class Stateless(Module):
    """Prints its public attributes, but for flags that are off."""

    def extra_repr(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name != "training"}
        plain = int, float, str, tuple, list
        return ", ".join(
            f"{name}={value!r}"
            for name, value in settings.items()
            if name[0] != "_" and isinstance(value, plain) and value is not False
        )
