FLAGS = {"device": "cpu", "threads": 1, "dtype": "Float32", "cache_tokens": 2048}
ENDLESS = {"max_tokens": None, "ignore_eos": True, "n": 64}
HI = [{"role": "user", "content": "hi"}]


def running(llm):
    return llm._frontend.dispatcher.stats.running


def is_idle(llm):
    llm.unpin("absent")  # answered after any abort, with the engine's state by then
    dispatcher = llm._frontend.dispatcher
    return not (dispatcher.stats.running or dispatcher.stats.waiting or dispatcher._generations)
