import pytest

from slurm_colo.slurm.job_id import JobId


@pytest.mark.parametrize(
    ("text", "known"), [("12", JobId(12)), ("12_0", JobId(12, task=0)), ("12+0", JobId(12, part=0))]
)
def test_an_id_reads_as_it_prints(text, known):
    assert (JobId.read(text), str(known)) == (known, text)


@pytest.mark.parametrize("text", ["", "12_[1-5]", "12.batch", "12_3+1", "-1", "١٢", "9" * 5000])
def test_other_text_is_no_id(text):
    assert JobId.read(text) is None
