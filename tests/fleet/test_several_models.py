from tests.fleet.rig import MODEL, Fleet, fresh_text
from tests.server.support import cached, save_tiny_chat_model


def test_pins_and_flushes_reach_each_model_of_each_replica(actor, tmp_path):
    other, prompt = save_tiny_chat_model(tmp_path / "other"), fresh_text()
    flags = ["--extra-model", f"other={other}", "--max-loaded-models", 1, "--disk-cache", tmp_path / "disk"]
    with Fleet(actor, *flags) as fleet:

        def pins(at, model):
            return [pin["name"] for pin in fleet.http.get(f"{at}/v1/prefixes?model={model}").json()["data"]]

        fleet.complete(prompt)
        fleet.post("/v1/prefixes", model="other", name="manual", prompt=fresh_text())
        for at in (fleet.url, *fleet.replicas):
            assert (pins(at, MODEL), pins(at, "other")) == ([], ["manual"])
        assert cached(fleet.complete("?", model="other", prefix="manual")) >= 400
        assert fleet.http.delete("/v1/prefixes/manual?model=other").status_code == 200
        assert [pins(at, "other") for at in fleet.replicas] == [[], []]
        assert any((tmp_path / "disk").glob("replica-*/trunkline-v1/*.safetensors"))
        fleet.post("/flush_cache")
        assert not any((tmp_path / "disk").rglob("*.safetensors"))
        assert cached(fleet.complete(prompt)) == 0
