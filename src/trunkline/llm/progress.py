"""The bar of `progress=True`. It is tqdm's: rich draws nothing until the end in a pipe or a notebook."""

import sys

from tqdm import tqdm

from trunkline.llm.replies import Reply


class ProgressBar:
    def __init__(self, total: int) -> None:
        seconds = 0.1 if sys.stderr.isatty() else 2  # a log keeps every redrawing
        self._bar = tqdm(total=total, unit="reply", mininterval=seconds, miniters=1, dynamic_ncols=True)
        self._prompt_tokens = self._cached_tokens = self._failures = 0

    def add(self, result: Reply | Exception) -> None:
        if isinstance(result, Exception):
            self._failures += 1
        else:
            self._prompt_tokens += len(result.prompt_token_ids)
            self._cached_tokens += result.cached_tokens
        cached = f"{self._cached_tokens / max(1, self._prompt_tokens):.0%} cached"
        failed = f", {self._failures} failed" if self._failures else ""
        self._bar.set_postfix_str(cached + failed, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
