"""Moves a TorchRec model's embedding tables out of its process and into Embank.

    python -m examples.torchrec_model

It saves a quantized DLRM, imports and serves its tables, offloads the model, and scores the same
batch before and after.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

from embank import Client
from embank.torch import offload

EMBANK_SERVER = [sys.executable, "-m", "embank_server"]
DIM, ROWS, DENSE_FEATURES, BATCH = 32, 1000, 4, 5


def make_model() -> DLRM:
    """Untrained, which makes no difference here."""
    tables = [
        EmbeddingBagConfig(ROWS, DIM, "users", feature_names=["user"]),
        EmbeddingBagConfig(ROWS, DIM, "movies", feature_names=["watched", "candidate"]),
    ]
    model = DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, [16, DIM], [16, 1])
    for table in model.sparse_arch.parameters():
        torch.nn.init.normal_(table, std=0.3)
    return quantize_inference_model(model.eval())


def make_batch() -> tuple[torch.Tensor, KeyedJaggedTensor]:
    ones = torch.ones(BATCH, dtype=torch.int64)
    lengths = torch.cat([ones, torch.randint(20, (BATCH,)), ones])
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    bags = KeyedJaggedTensor(["user", "watched", "candidate"], ids, lengths=lengths)
    return torch.rand(BATCH, DENSE_FEATURES), bags


@torch.no_grad()
def main() -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    model, batch = make_model(), make_batch()
    local = model(*batch).squeeze(1)

    with tempfile.TemporaryDirectory() as folder:
        saved, store = Path(folder, "model.pt"), Path(folder, "store")
        torch.save(model.state_dict(), saved)
        layout = ["--layout", "torchrec-int8", "--dim", str(DIM)]
        subprocess.run([*EMBANK_SERVER, "import", store, saved, *layout], check=True)

        address = f"unix:{folder}/socket"
        listen = ["--listen", address, "--metrics-listen", "127.0.0.1:0"]
        with subprocess.Popen([*EMBANK_SERVER, "serve", store, *listen]) as server:
            try:
                with Client(address, timeout_s=120) as client:  # It waits for the server.
                    offload(model, client)
                    served = model(*batch).squeeze(1)
            finally:
                server.terminate()

    print(f"scores with TorchRec's tables: {local.numpy()}")
    print(f"scores with Embank's tables:   {served.numpy()}")
    print(f"largest difference: {(served - local).abs().max():.1e}")
    return local, served


if __name__ == "__main__":
    main()
