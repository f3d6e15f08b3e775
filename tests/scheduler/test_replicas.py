"""Replicas of one service are kept apart."""

from scheduler.queueing import Site, job, node


def server(number, name="chat", **fields):
    return job(number, f"role=infer&mem=8G&name={name}", **fields)


def places(*jobs):
    site = Site([node("n1", 2), node("n2", 2)], jobs)
    site.tick()
    return [site.place(each.job_id) for each in jobs]


def test_replicas_take_other_nodes_then_other_gpus_and_only_then_share():
    found = places(*map(server, range(1, 6)))
    assert {name for name, _ in found[:2]} == {"n1", "n2"}
    assert len(set(found[:4])) == 4
    assert found[4] in found[:4]


def test_other_names_and_other_users_are_not_replicas():
    assert len(set(places(server(1), server(2, "embed"), server(3, uid=1001)))) == 1


def test_without_a_name_the_program_tells():
    tasks = [job(1, "role=infer&mem=8G", job_id=f"1_{task}") for task in (0, 1)]
    assert {name for name, _ in places(*tasks)} == {"n1", "n2"}
