import torch
from safetensors.torch import load_file, save_file

from rbln_cli.compiler import graph_backend
from tests import oracle, tiny


def test_int4_spends_its_precision_on_inputs_that_run_large(own_checkpoint, load, monkeypatch):
    """The same model, with some inputs made 30 times larger and their weights as much smaller."""
    folder, ids, gain = (
        own_checkpoint("llama"),
        tiny.token_ids(40),
        1 + 29 * (torch.arange(40) % 8 == 0),
    )
    state = load_file(folder / "model.safetensors")
    for name, tensor in state.items():
        if name.endswith("layernorm.weight"):
            tensor *= gain
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            tensor /= gain
    save_file(state, folder / "model.safetensors")
    theirs = oracle.their_logits(tiny.load_reference(folder), ids)

    def error():
        return (
            load(folder, quantization={"weights": "int4"}).forward(prompt_token_ids=ids).logits
            - theirs
        ).std()

    calibrated, input_factors = error(), graph_backend.input_factors
    monkeypatch.setattr(graph_backend, "input_factors", lambda *given: input_factors(*given) ** 0)
    assert calibrated < 0.25 * theirs.std() and calibrated < error() / 3
