"""Hosted PostgreSQL and Redis setups (TLS, Sentinel, PgBouncer), and rolling upgrades."""

import asyncio
import os
import shutil
import tempfile
from contextlib import AsyncExitStack, ExitStack, closing
from pathlib import Path

import pytest
import redis as redis_py
import trustme

from cortex_worker.base.errors import ConfigError, Unavailable
from cortex_worker.db.schema import HEAD, migrate_database, upgrade_database
from cortex_worker.pubsub.redis import RedisPubSub
from cortex_worker.ratelimit.counters import CounterKey
from harness.fleet import write_config
from harness.model import build_task
from harness.servers import (
    ManagedProcess,
    PostgresServer,
    RedisServer,
    find_program,
    find_unused_port,
    is_port_open,
)
from harness.waiting import wait_until, wait_until_async
from harness.web import BlockedResponse
from tests.conftest import call_or_skip, fleet_only
from tests.running_agent import RunningAgent


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
async def start_with_urls(servers, tmp_path, model, tools):
    async with AsyncExitStack() as stack:

        async def start_with_urls(database_url, redis_url, workers=1, **overrides):
            path = write_config(tmp_path, model, tools, **overrides)
            return await RunningAgent.open(
                stack, path, {"database_url": database_url, "redis_url": redis_url}, workers
            )

        yield start_with_urls


@pytest.fixture
def shared_directory(servers):
    """PostgreSQL and PgBouncer refuse to run as root, and cannot read root's directories."""
    directory = Path(servers.enter_context(tempfile.TemporaryDirectory()))
    if os.geteuid() == 0:
        shutil.chown(directory, "postgres")
    return directory


async def test_postgres_and_redis_tls_certificates_are_verified(
    start_with_urls, servers, shared_directory
):
    authority, key_path = trustme.CA(), shared_directory / "key.pem"
    authority.cert_pem.write_to_path(trusted_ca_path := shared_directory / "ca.pem")
    trustme.CA().cert_pem.write_to_path(other_ca_path := shared_directory / "other.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key_path)
    key_path.chmod(0o600), os.chown(key_path, shared_directory.stat().st_uid, -1)
    options = ("--ssl=on", f"--ssl_cert_file={key_path}", f"--ssl_key_file={key_path}")
    postgres = servers.enter_context(closing(call_or_skip(lambda: PostgresServer(*options))))
    tls_options = (
        "--tls-port",
        port := find_unused_port(),
        "--tls-cert-file",
        key_path,
        "--tls-key-file",
        key_path,
    )
    servers.enter_context(closing(RedisServer(*tls_options, "--tls-auth-clients", "no")))
    database, redis = (
        f"{postgres.url()}?sslmode=verify-full&sslrootcert=",
        f"rediss://127.0.0.1:{port}/0",
    )
    migrate_database(f"{database}{trusted_ca_path}")
    agent = await start_with_urls(
        f"{database}{trusted_ca_path}", f"{redis}?ssl_ca_certs={trusted_ca_path}"
    )

    assert (await agent.run_session()).status == "completed"
    assert (
        await agent.engine.broker.is_queue_empty("default")
        and await agent.engine.pubsub.fetch_eviction_policy()
    )
    untrusting_engine = (
        await start_with_urls(f"{database}{other_ca_path}", redis, workers=0)
    ).engine
    assert not await untrusting_engine.broker.is_queue_empty("default")
    for query in (
        untrusting_engine.db.fetch_revision,
        untrusting_engine.pubsub.fetch_eviction_policy,
    ):
        with pytest.raises(Unavailable, match="certificate verify failed"):
            await query()


async def test_session_completes_across_a_sentinel_failover(
    start_with_urls, servers, database_url, model, tmp_path
):
    redis_options = (
        "--requirepass",
        "p@ss",
        "--masterauth",
        "p@ss",
        "--repl-diskless-sync-delay",
        "0",
        "--dir",
        tmp_path,
    )
    master = servers.enter_context(closing(call_or_skip(lambda: RedisServer(*redis_options))))
    servers.enter_context(
        closing(RedisServer(*redis_options, "--replicaof", "127.0.0.1", master.port))
    )
    with redis_py.Redis("127.0.0.1", master.port, password="p@ss") as client:
        wait_until(lambda: client.info("replication").get("slave0", {}).get("state") == "online")
    settings = (
        "auth-pass main p@ss",
        "down-after-milliseconds main 1000",
        "failover-timeout main 2000",
    )
    lines = [f"port {(port := find_unused_port())}", "bind 127.0.0.1", "requirepass own"]
    lines += (
        f"sentinel {setting}" for setting in (f"monitor main 127.0.0.1 {master.port} 1", *settings)
    )
    Path("sentinel.conf").write_text("\n".join(lines))
    servers.callback(
        ManagedProcess([find_program("redis-server"), "sentinel.conf", "--sentinel"]).kill_group
    )
    wait_until(lambda: is_port_open(port))
    hosts = f"127.0.0.1:{find_unused_port()},127.0.0.1:{port}"  # The first sentinel is down.
    agent = await start_with_urls(
        database_url, f"sentinel://:p%40ss@{hosts}/1?master=main&sentinel_password=own"
    )
    hold = model.queue_responses("a", BlockedResponse())
    session_id = await agent.submit_session()
    await wait_until_async(lambda: hold.blocked_count)
    master.stop()
    hold.release()

    assert (await agent.wait_for_session(session_id)).status == "completed" and len(
        model.calls
    ) == 6
    assert await agent.engine.pubsub.fetch_eviction_policy() == "noeviction"


async def test_pgbouncer_in_transaction_mode(
    start_with_urls, servers, shared_directory, postgres, redis
):
    name, port = postgres.create_database().rpartition("/")[2], find_unused_port()
    (shared_directory / "pool.ini").write_text(
        f"[databases]\n{name} = host=127.0.0.1 port={postgres.port} user=cortex\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
        "pool_mode = transaction\ndefault_pool_size = 3\n"
    )
    user_options = {"user": "postgres"} if os.geteuid() == 0 else {}
    pgbouncer = ManagedProcess(
        [call_or_skip(lambda: find_program("pgbouncer")), "pool.ini"],
        cwd=shared_directory,
        **user_options,
    )
    servers.callback(pgbouncer.kill_group)
    wait_until(lambda: is_port_open(port))
    await upgrade_database(
        url := f"postgresql://cortex@127.0.0.1:{port}/{name}", should_use_wal=True
    )
    agent, _ = [await start_with_urls(url, redis.url, budget={"tokens": 10**6}) for _ in range(2)]
    sessions = await asyncio.gather(*(agent.run_session() for _ in range(10)))

    assert {session.status for session in sessions} == {"completed"}
    assert (await agent.wait_for_batch(await agent.submit_batch(5))).status == "completed"


async def test_two_deployments_on_one_redis_are_isolated(start_with_urls, postgres, redis):
    agents = {
        name: await start_with_urls(
            postgres.create_database("template1"), redis.url, redis={"key_prefix": name}
        )
        for name in ("blue", "green")
    }
    for agent in agents.values():
        session = await agent.run_session()
        replies = await asyncio.to_thread(agent.engine.broker.app.control.ping, timeout=1.5)
        assert {task_view.worker_id for task_view in session.tasks} == {agent.worker.id}
        assert [list(reply) for reply in replies] == [[f"cortex@{agent.worker.id}"]]

    names = [*redis.client.keys(), *redis.client.pubsub_channels()]
    assert {name.partition(":")[0] for name in names} == set(agents)


async def test_schema_one_migration_ahead_is_accepted_and_two_ahead_is_rejected(start_agent, urls):
    agent = await start_agent()
    for table in ("sessions", "steps", "journal", "events", "lanes"):
        await agent.execute_sql(f"ALTER TABLE {table} ADD COLUMN newer TEXT")
    await agent.execute_sql(f"UPDATE alembic_version SET version_num = '{int(HEAD) + 1:04}'")
    await upgrade_database(
        urls.get("database_url") or Path("cortex_storage/cortex.db"), should_use_wal=True
    )
    for running_agent in (agent, await start_agent()):
        await running_agent.services.fleet.require_ready()
        assert (await running_agent.run_session()).status == "completed"
    await agent.execute_sql(f"UPDATE alembic_version SET version_num = '{int(HEAD) + 2:04}'")
    with pytest.raises(ConfigError, match="newer Cortex"):
        await agent.services.fleet.require_ready()


@fleet_only
async def test_old_worker_defers_an_unknown_task_type_to_a_new_worker(start_agent):
    await start_agent()
    upgraded_agent = await start_agent(workers=0, task_types=[{"name": "newer"}])
    session_id = await upgraded_agent.submit_session(tasks=[build_task("a", type="newer")])
    await wait_until_async(
        lambda: upgraded_agent.execute_sql(
            "SELECT 1 FROM events WHERE body LIKE '%has no task type%'"
        )
    )
    await upgraded_agent.add_worker()
    session = await upgraded_agent.wait_for_session(session_id)

    assert (session.status, session.tasks[0].attempts) == ("completed", 1)


async def test_sentinel_over_tls_verifies_certificates_and_hides_its_password(
    start_with_urls, servers, postgres, tmp_path
):
    authority, port, sentinel_port = trustme.CA(), find_unused_port(), find_unused_port()
    authority.cert_pem.write_to_path(ca_path := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("key.pem")
    tls_options = ["--tls-cert-file", tmp_path / "key.pem", "--tls-key-file", tmp_path / "key.pem"]
    tls_options += ["--tls-ca-cert-file", ca_path, "--tls-auth-clients", "no"]
    servers.enter_context(
        closing(call_or_skip(lambda: RedisServer("--tls-port", port, *tls_options)))
    )
    lines = ["port 0", f"tls-port {sentinel_port}", "tls-replication yes", "bind 127.0.0.1"]
    lines += ["requirepass PRIVATE", f"sentinel monitor main 127.0.0.1 {port} 1"]
    Path("sentinel.conf").write_text("\n".join(lines))
    command = [find_program("redis-server"), "sentinel.conf", "--sentinel", *tls_options]
    servers.callback(ManagedProcess(command).kill_group)
    wait_until(lambda: is_port_open(sentinel_port))
    database = postgres.create_database("template1")
    url = f"sentinels://127.0.0.1:{sentinel_port}?master=main&sentinel_password=PRIVATE"
    agent = await start_with_urls(database, f"{url}&ssl_ca_certs={ca_path}")

    assert (
        await agent.run_session()
    ).status == "completed" and await agent.engine.pubsub.fetch_eviction_policy()
    assert agent.engine.broker.app.backend.client.ping()
    stats = await asyncio.to_thread(
        agent.engine.broker.app.control.inspect(timeout=9, limit=1).stats
    )
    assert "total" in str(stats) and "PRIVATE" not in str(stats)
    with pytest.raises(Unavailable, match="certificate verify failed"):
        await (
            await start_with_urls(database, url, workers=0)
        ).engine.pubsub.fetch_eviction_policy()


async def test_counter_records_a_burst_larger_than_the_connection_pool(redis):
    pubsub, increment = RedisPubSub(redis.url, "cortex"), {CounterKey.from_ttl("requests", 60): 1}
    counts = await asyncio.gather(*(pubsub.update_counters("burst", increment) for _ in range(150)))
    await pubsub.close()

    assert max(sum(counters.values()) for counters in counts) == 150
