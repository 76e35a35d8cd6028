import psutil

from embank import Client
from harness.servers import serve, wait_until
from tests.server.processes.test_starting import one_line_of_error


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [each for each in children if "--multiprocessing-fork" in each.cmdline()]


def all_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(ended, processes)))


def test_workers_share_a_port_the_tables_and_the_metrics(
    store, tmp_path_factory, on_each_transport
):
    path = tmp_path_factory.mktemp("s") / "socket"
    listen = "--listen", "127.0.0.1:0", "--listen", f"unix:{path}"
    with serve(store, "--workers", 2, "--allow-writes", *listen) as server:
        workers = workers_of(server)
        assert len(workers) == 2
        with Client(server.address, connections=32) as client:
            for number in range(64):  # Each is read back at once, from whichever worker.
                client.upsert({"t": ([0], [[number, 0.0]])})
                assert client.rows("t", [0])[0, 0] == number
            for worker in workers:
                assert any(
                    each.status == psutil.CONN_ESTABLISHED for each in worker.net_connections()
                )
        with Client(f"unix:{path}") as client:
            assert client.rows("t", [1]).tolist() == [[2, 3]]
        assert server.metric("embank_requests_total", rpc="Lookup", code="OK") == 65
        assert server.metric("embank_request_seconds_count", rpc="Upsert") == 64
        assert server.metric("embank_ids_total", table="t") == 65
        assert server.metric("embank_table_rows", table="t") == 4
        wait_until(lambda: server.metric("embank_store_version") == 65)
        assert server.get("/healthz") == "SERVING\n"

        [base] = map(str, (store / "tables").iterdir())
        for worker in workers:
            assert [each.anonymous for each in worker.memory_maps() if each.path == base] == [0]
        for count in 1, 2:
            line = one_line_of_error(store, "--listen", server.address, "--workers", count)
            assert "already in use" in line
        family = psutil.Process(server.process.pid).children(recursive=True)
    assert server.process.returncode == 0
    assert all_ended(family)


def test_a_worker_that_dies_takes_the_rest_with_it(store):
    with serve(store, "--workers", 2) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        workers_of(server)[1].kill()
        assert server.process.wait(30) == 1
        assert all_ended(family)
    assert "was ended by signal 9" in server.log()


def test_workers_end_when_the_supervisor_is_killed(store):
    with serve(store, "--workers", 2) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        assert all_ended(family)
