from contextlib import suppress
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.model import ColoError, Endpoint, Options, Role, Slo, parse_size_mib
from slurm_colo.slurm.credit import credited_min, with_credit
from slurm_colo.slurm.request import (
    Binding,
    Request,
    as_restored,
    is_restored,
    read_binding,
    read_request,
    with_binding,
    with_reason,
)

# Jobs may wait through an upgrade, so every later release must read this text.
VERSION_1 = (
    "site-note colo/1?args=--lr%200.1&begin=1800000000&exclude=n2&gpus=2&gres=gres:nic:1&mem=1.5G"
    "&metrics=8002/m%23latency&model=a100&nodes=n1&partition=gpu&per_task=1&profile=a%20b"
    "&role=infer&slo=ttft-p99.9:1.5s&slowdown=1.5&threads=50%25&throttle=4&util=30"
    " colo-bound/1?node=n1&gpus=0-3&shards=15&bound_s=1798193545&why=takes+n1"
)
KEYS = [*Request.__struct_fields__, "role", "mem", "util", "threads", "slowdown", "slo", "metrics"]


def test_version_1():
    options = Options(
        Role.INFER,
        1536,
        30,
        50,
        1.5,
        Slo(1500, 99.9, "ttft"),
        Endpoint(8002, "/m", "latency"),
        "a b",
    )
    assert read_request(VERSION_1) == Request(
        options, 2, "a100", "gres:nic:1", "--lr 0.1", "n1", "n2", 1800000000, 4
    )
    assert read_binding(VERSION_1) == Binding("n1", (0, 3), 15, 1798193545, "takes n1")


@pytest.mark.parametrize(
    "field", ["util=nan", "threads=0", "mem=-1G", "slo=p0:1s", "gpus=0", "mps=1"]
)
def test_a_forged_value_is_refused(field):
    with pytest.raises(ColoError, match="submit it again"):
        read_request(f"colo/1?role=train&{field}")


@given(st.dictionaries(st.sampled_from(KEYS), st.text() | st.sampled_from(["1", "1e999", "9G"])))
def test_any_fields_give_a_request_or_a_clear_error(fields):
    try:
        request = read_request(f"colo/1?{urlencode({'role': 'train'} | fields)}")
    except ColoError as error:
        assert "submit it again" in str(error)
    else:
        assert 1 <= (request.options.threads_pct or 1) <= 100
        assert request.gpus >= 1


PIECES = [*" &=%?-#{}/:\n\x00٣", "%ff", "9" * 5000, "1e999", "nan", " colo/1?", " colo-waits: "]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), st.sampled_from(PIECES))))
def test_a_damaged_comment_is_read_or_refused_and_can_be_bound_again(damage):
    comment = f"{VERSION_1} colo-credit/1?min=7"
    for at, length, piece in damage:
        comment = comment[:at] + piece + comment[at + length :]
    with suppress(ColoError):
        if request := read_request(comment):
            assert request.all_gpus >= 1
            assert request.warning is None
    read_binding(comment)
    assert credited_min(with_credit(comment, 3)) == 3
    assert is_restored(as_restored(comment))


@given(st.text())
def test_other_tools_comments_are_not_ours(text):
    comment = text.replace("colo", "")
    assert (read_request(comment), read_binding(comment), is_restored(comment)) == (
        None,
        None,
        False,
    )


@given(st.text(min_size=1), st.lists(st.integers(0, 15), min_size=1, max_size=8))
def test_a_binding_replaces_the_last_and_keeps_the_rest(why, gpus):
    binding = Binding("n2", tuple(gpus), 7, 5, why)
    comment = with_binding(VERSION_1, binding)
    assert (read_binding(comment), read_request(comment)) == (binding, read_request(VERSION_1))
    assert comment.startswith("site-note ")
    assert read_binding(as_restored(comment)) is None
    assert is_restored(as_restored(comment))


def test_mps_is_on_unless_declined():
    assert read_request("colo/1?role=train").options.mps
    assert not read_request("colo/1?mps=no&role=train").options.mps


FORGERIES = ["colo-restored/1", "colo-waits:", "colo/1?role=infer", VERSION_1.split()[-1]]


@given(st.lists(st.sampled_from([*FORGERIES, " ", "\n", "\u2003"]) | st.text()).map("".join))
def test_a_reason_is_only_text(text):
    parked = "site-note colo/1?role=train"
    comment = with_reason(with_reason(parked, "an earlier one"), text)
    assert comment.isprintable()
    assert read_request(comment) == read_request(parked)
    assert (read_binding(comment), is_restored(comment)) == (None, False)
    assert with_reason(comment, "it is held") == f"{parked} colo-waits: it is held"
    assert with_reason(comment, "") == parked
    assert as_restored(comment) == as_restored(parked)
    binding = Binding("n1", (0,), 7, 5, "takes n1")
    assert with_binding(comment, binding) == with_binding(parked, binding)


@pytest.mark.parametrize(("text", "mib"), [("12G", 12288), ("1.5gib", 1536), ("512MB", 512)])
def test_sizes(text, mib):
    assert parse_size_mib(text) == mib


@given(st.sampled_from(["", "ttft-", "itl-"]), st.integers(0, 999), st.integers(1, 10**6))
def test_an_slo_reads_back(prefix, rank, target_ms):
    text = f"{prefix}{f'p{rank / 10:g}' if rank else 'mean'}:{target_ms}ms"
    assert str(Slo.parse(text)) == text
