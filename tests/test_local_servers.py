"""What is remembered of a local server's answers, while its model comes and goes."""

from types import SimpleNamespace

import pytest

TRAINED, IDLE, DOWN = 131_072, 0, None


@pytest.fixture
def window(cf, monkeypatch):
    """The window for a request, given what Ollama would now say is in force."""
    servers, caller = cf.Servers(), SimpleNamespace(version=(0, 12, 4))
    monkeypatch.setattr(cf, "LOADED_SECONDS", 0)
    monkeypatch.setattr(cf, "UNLOADED_SECONDS", 0)

    async def window(in_force, **params):
        async def connection_of(caller, model):
            if in_force is DOWN:
                raise ConnectionError

        async def ask_ollama(connection):
            return cf.Served(in_force, TRAINED, cf.OLLAMA_LOADED)

        monkeypatch.setattr(cf, "connection_of", connection_of)
        monkeypatch.setattr(cf, "ask_ollama", ask_ollama)
        model = cf.Model(["m"], {"id": "m", "owned_by": "ollama"}, params)
        return cf.window_of(model, cf.Valves(), await servers.served(caller, model))

    return window


async def test_an_idle_model_comes_back_with_the_window_that_it_took_unasked(window):
    assert await window(IDLE) == (4096, "not loaded yet")
    assert await window(32_768) == (32_768, "Ollama, as loaded")
    assert await window(IDLE) == (32_768, "last loaded")


async def test_one_chats_own_num_ctx_is_not_expected_to_come_back(window):
    assert await window(IDLE, num_ctx=65_536) == (65_536, "num_ctx")
    assert await window(65_536) == (65_536, "Ollama, as loaded")
    assert await window(IDLE) == (4096, "not loaded yet")


async def test_nor_is_the_window_that_another_client_had_loaded(window):
    await window(65_536)
    assert await window(IDLE) == (4096, "not loaded yet")


async def test_the_last_answer_stands_while_the_server_fails(window):
    assert await window(32_768) == await window(DOWN) == (32_768, "Ollama, as loaded")
