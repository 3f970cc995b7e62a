"""One client, which stays open while the server switches between versions."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import pipeline
from pipeline.common.errors import DataError
from tests.serving.servers import wait_until

pytestmark = pytest.mark.slow


def test_no_request_fails_while_a_version_is_published(
    server, client, demo_rows_and_scores, demo_export
):
    server.serve_export(demo_export)
    frame, expected = demo_rows_and_scores
    rows, stop_event = frame.head(3).to_dict("list"), threading.Event()

    def count_warm_ups():
        return server.log_path.read_text().count("Finished reading warmup data")

    def send_requests():
        while not stop_event.wait(0.01):
            assert_allclose(client.predict(rows), expected[:3], atol=1e-5)

    warm_up_count = count_warm_ups()
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(send_requests) for _ in range(2)]
        try:
            server.publish_version(demo_export)
        finally:
            stop_event.set()
        for future in futures:
            future.result()
    if server.kind != "local":
        wait_until(lambda: count_warm_ups() > warm_up_count)


def test_the_client_follows_forced_publishes_and_a_rollback(
    server, client, demo_rows_and_scores, demo_export, shop_log, shop_export, comma_export
):
    server.serve_export(demo_export)
    demo_rows, _ = demo_rows_and_scores
    client.predict(demo_rows)
    pipe_rows = shop_log.head(30)
    list_rows = pipe_rows.assign(tags=pipe_rows.tags.str.split("|"))
    pipe_scores = pipeline.score(pipe_rows, model=shop_export)
    comma_scores = pipeline.score(
        pipe_rows.assign(tags=list_rows.tags.str.join(",")), model=comma_export
    )

    server.publish_version(shop_export)  # adds and drops features
    assert_allclose(client.predict(list_rows), pipe_scores, atol=1e-5)
    with pytest.raises(DataError) as error:
        client.predict(demo_rows)
    assert error.value.column in shop_log.columns.difference(demo_rows.columns)

    server.publish_version(comma_export)  # the same inputs, so the server itself raises no error
    assert_allclose(client.predict(list_rows), comma_scores, atol=1e-5)

    shutil.rmtree(server.export_directory / str(server.version))
    server.wait_for_version(server.version - 1)
    server.source_export = shop_export
    assert_allclose(client.predict(list_rows), pipe_scores, atol=1e-5)


def test_rank_normalizes_ids_on_a_model_with_unusual_names_and_no_context(
    server, client, shop_export
):
    server.serve_export(shop_export)
    context = {"User ID": "007", "tags": "a", "price": 0.5}
    item_1, *item_1_variants, item_2 = client.rank(context, {"item-id": [1, 1.0, "1", "1.0", 2]})
    assert_allclose(item_1_variants, item_1, atol=1e-7)
    assert abs(item_1 - item_2) > 1e-4

    context = {"item-id": 1, "tags": "a", "price": 0.5}
    padded, plain, number = client.rank(context, {"User ID": ["007", "7", 7]})
    assert plain == pytest.approx(number, abs=1e-7) != padded
