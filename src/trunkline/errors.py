"""The errors that Trunkline raises on purpose. Their text is written for the user."""

from typing import Self


class TrunklineError(Exception):
    """Base of every error below. `item` names the prompt at fault, if it is one of a list."""

    item: str | None = None

    def __str__(self) -> str:
        text = super().__str__()
        return f"{self.item}: {text}" if self.item and not text.startswith(self.item) else text


class StartupError(TrunklineError):
    """A setting, a model or a file that Trunkline cannot start with."""


class NoRoomError(StartupError):
    """A model or its cache does not fit in the free memory. It might once another is unloaded."""


class RequestError(TrunklineError, ValueError):
    """A request that cannot be served as it stands. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextError(RequestError):
    """A prompt of `tokens` that leaves no room in a context of `limit`. Protocols word it differently."""

    tokens = limit = 0
    exact = True  # False if `tokens` is a lower bound, since the rest of the text was not tokenized

    @classmethod
    def of(cls, field: str, tokens: int, limit: int, *, exact: bool = True) -> Self:
        count = f"{tokens} tokens" if exact else f"over {tokens} tokens"
        room = f"the maximum context length is {limit}, the reply included"
        error = cls(f"{field} is too long: {count}, where {room}", field)
        error.tokens, error.limit, error.exact = tokens, limit, exact
        return error


class UnknownPinError(RequestError):
    """A request names a pin that its tenant does not have."""


class PinBudgetError(RequestError):
    """A named pin that the budget cannot hold."""


class EngineError(TrunklineError):
    """The engine failed a request, or its process has ended."""


class GenerationError(EngineError):
    """One request failed while it ran: its logits were not numbers, say. The engine goes on."""


class ModelLoadError(EngineError):
    """One of a server's models could not be loaded. The others go on."""


class ServerError(TrunklineError):
    """Another server, of which Trunkline is the client, cannot be reached or has failed a request."""


class GrammarError(RequestError):
    """A request's grammar could not be compiled, or outgrew its limits during the reply."""
