"""Writes a batch's input, runs the command, and reads its output."""

import json
import subprocess
import sys

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def line(custom_id, url=COMPLETIONS, **body):
    body = {"max_tokens": 3, "temperature": 0} | (body or {"prompt": f"about {custom_id}"})
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False).encode() + b"\n"


def read_results(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def is_answer(result):
    return result["error"] is None and result["response"]["status_code"] == 200


class Batch:
    """`trunkline batch` on input.jsonl and output.jsonl in a folder."""

    def __init__(self, model, folder, *flags):
        command = [sys.executable, "-m", "trunkline", "batch", model]
        command += ["--input", folder / "input.jsonl", "--output", folder / "output.jsonl"]
        command += ["--threads", 1, "--device", "cpu", "--dtype", "float32", "--log-format", "json", *flags]
        self.process = subprocess.Popen([*map(str, command)], stderr=subprocess.PIPE, text=True)

    def wait(self):
        """Returns the exit status."""
        try:
            self.log = self.process.communicate(timeout=240)[1]
        finally:
            self.process.kill()
        assert "Traceback" not in self.log, self.log
        return self.process.returncode

    def counts(self, *names):
        (summary,) = [record for record in map(json.loads, self.log.splitlines()) if "skipped" in record]
        return [summary[name] for name in names]
