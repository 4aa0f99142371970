"""An embedding or rerank model's process. `RetrievalClient` starts it."""

import logging
import os
from multiprocessing.connection import Connection

from trunkline.logs.setup import log_as_engine
from trunkline.retrieval.messages import Slice
from trunkline.runner.machine import available_cores

logger = logging.getLogger(__name__)

# A thread that shares its core with the engine's gets a quarter of it. At 19 it would get a seventieth.
_NICENESS = 5
_CORES_PER_THREAD_BESIDE_STREAMS = 4


def main(connection: Connection) -> None:
    settings, kind = connection.recv()
    log_as_engine(settings)
    # Threads take both of these from the moment when they start, so torch is imported afterwards.
    os.nice(_NICENESS)
    os.environ["OMP_WAIT_POLICY"] = "passive"  # an idle thread would spin on a core that the engine needs
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import torch

    from trunkline.retrieval.loading import load_model

    cores = settings.threads or available_cores()
    few_cores = max(1, cores // _CORES_PER_THREAD_BESIDE_STREAMS)
    torch.set_num_threads(few_cores)
    logger.info("loading the weights")
    model = load_model(settings, kind)
    connection.send(model.info)
    while True:
        work: Slice = connection.recv()
        torch.set_num_threads(few_cores if work.beside_streams else cores)
        connection.send(model.run(work.items))
