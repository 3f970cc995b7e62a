"""Run code at a fixed point of a training run, to test what happens concurrently with it."""

from pipeline.jobs import model_card


def call_before_next_export(monkeypatch, callback):
    """Call `callback` once, after the next run has trained and before it takes the lock."""
    build_model_card = model_card.build_model_card

    def build_card_and_call_back(*arguments):
        monkeypatch.setattr(model_card, "build_model_card", build_model_card)
        card = build_model_card(*arguments)
        callback()
        return card

    monkeypatch.setattr(model_card, "build_model_card", build_card_and_call_back)
