"""The errors that Trunkline raises on purpose. Their text is written for the user."""


class TrunklineError(Exception):
    """Base of every error below."""


class StartupError(TrunklineError):
    """A setting, a model or a file that Trunkline cannot start with."""


class RequestError(TrunklineError, ValueError):
    """A request that cannot be served as it stands. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextError(RequestError):
    """A prompt that leaves no room in the context."""


class PinBudgetError(RequestError):
    """A named pin that the budget cannot hold."""


class EngineError(TrunklineError):
    """The engine failed a request, or its process has ended."""


class GenerationError(EngineError):
    """One request failed while it ran: its logits were not numbers, say. The engine goes on."""


class GrammarError(RequestError):
    """A request's grammar could not be compiled, or outgrew its limits during the reply."""
