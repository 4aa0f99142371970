"""The chat's loop: its history, its commands and its turns."""

import re
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing

from trunkline.errors import GenerationError, RequestError, ServerError, TrunklineError
from trunkline.terminal.interface import ChatModel, Message, Words
from trunkline.terminal.keyboard import FENCE, Keyboard
from trunkline.terminal.screen import Screen, describe_turn, printable

_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.IGNORECASE | re.DOTALL)
_HELP = f"""\
/clear        Forget the chat, but for the system prompt.
/undo         Forget the last question and its answer.
/system TEXT  Replace the system prompt. Without TEXT, remove it.
/exit         End the chat, as Ctrl-D does.
Ctrl-C stops a reply. To type several lines, put them between {FENCE} and {FENCE}."""


def run_chat(opening: AbstractContextManager[ChatModel], system_prompt: str | None) -> int:
    """Returns the exit status, which tells a script that a turn or a command has failed."""
    try:
        with opening as model:
            return _Chat(model, system_prompt).run()
    except TrunklineError as error:  # it may quote a server or a model's files
        raise TrunklineError(printable(str(error))) from None


class _Chat:
    def __init__(self, model: ChatModel, system_prompt: str | None) -> None:
        self._model = model
        self._system_prompt = system_prompt
        self._history: list[Message] = []  # questions and answers in turn
        self._keyboard = Keyboard()
        self._screen = Screen()
        self._has_failed = False

    def run(self) -> int:
        is_interactive = self._keyboard.is_interactive
        if is_interactive:
            self._screen.note(f"Chatting with {self._model.name}. /help lists the commands, and Ctrl-D ends.")
        while True:
            try:
                self._take_input()
            except EOFError:
                break
            except KeyboardInterrupt:
                if not is_interactive:
                    raise
                self._screen.note("\n[Ctrl-D or /exit ends the chat]")
        if is_interactive:
            self._screen.note("")
        return int(self._has_failed and not is_interactive)

    def _take_input(self) -> None:
        line = self._keyboard.read_line()
        if command := _COMMAND.fullmatch(line.strip()):
            self._run_command(command[1].lower(), self._whole_text(command[2] or ""))
        elif (question := self._whole_text(line)).strip():
            self._take_turn({"role": "user", "content": question})

    def _whole_text(self, line: str) -> str:
        return self._keyboard.read_block(line) if line.lstrip().startswith(FENCE) else line

    def _run_command(self, name: str, argument: str) -> None:
        match name, argument:
            case "exit" | "quit" | "bye", "":
                raise EOFError
            case "help" | "?", "":
                self._screen.note(_HELP)
            case "clear", "":
                self._history.clear()
                self._screen.note("[the chat is empty]")
            case "undo", "":
                del self._history[-2:]
                self._screen.note(f"[the chat has {len(self._history)} messages]")
            case "system", _:
                self._system_prompt = argument
                self._screen.note(f"[the system prompt is {'set' if argument else 'removed'}]")
            case _:
                self._fail(f"that is not a command: see /help, or put it between {FENCE} to send it")

    def _take_turn(self, question: Message) -> None:
        system = [{"role": "system", "content": self._system_prompt}] if self._system_prompt else []
        said: list[Words] = []
        try:
            self._stream_reply([*system, *self._history, question], said)
        except (RequestError, GenerationError, ServerError) as error:
            self._fail(str(error))
            return
        except KeyboardInterrupt:
            if not self._keyboard.is_interactive:
                raise
            if not any(words.text for words in said):
                self._screen.note("[stopped, and left out of the chat]")
                return
            self._screen.note("[stopped]")
        finally:
            self._screen.end_line()
        self._history += [question, _as_message(said)]

    def _stream_reply(self, messages: Sequence[Message], said: list[Words]) -> None:
        """Adds to `said` as it goes, so that Ctrl-C keeps what was shown."""
        sent_at = first_at = last_at = time.perf_counter()
        with closing(self._model.answer(messages)) as reply:
            for news in reply:
                if isinstance(news, Words):
                    last_at = time.perf_counter()
                    first_at = first_at if said else last_at
                    said.append(news)
                    self._screen.show(news)
                else:
                    self._screen.note(describe_turn(news, first_at - sent_at, last_at - first_at))

    def _fail(self, message: str) -> None:
        self._has_failed = True
        self._screen.error(message)


def _as_message(said: Sequence[Words]) -> Message:
    """Just as it was generated, reasoning included, so that the next turn finds it cached."""
    message = {"role": "assistant", "content": "".join(words.text for words in said)}
    if reasoning := "".join(words.reasoning for words in said):
        message["reasoning_content"] = reasoning
    return message
