import os
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # for the fork server
if os.uname().sysname == "Linux":
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
if not os.environ.get("ELECTRA_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests compare bits, which only the CPU promises
    os.environ["TRITON_INTERPRET"] = "1"  # for this process; the scripts get it only where a test asks

import harness  # noqa: E402
import pytest  # noqa: E402
import samples  # noqa: E402
import torch  # noqa: E402
from hypothesis import settings  # noqa: E402

import model  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_and_end_leftovers():
    torch.manual_seed(0)
    yield
    while harness.STARTED:
        harness.STARTED.pop().kill()


@pytest.fixture
def job_for():
    """Makes this process a job of one rank."""
    yield model.Job
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("ELECTRA_TEST_DATA"):
        pytest.skip("needs the public corpora and question files; see ELECTRA_TEST_DATA in docs/code.md")
    return Path(os.environ["ELECTRA_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(samples.as_text(samples.documents()))
    return path


@pytest.fixture(scope="session")
def shards(corpus):
    flags = ["--vocab_size", 400, "--max_seq_length", 32, "--valid_fraction", 0.1, "--whole_words"]
    harness.run("prepare_data", "--input", corpus, "--output", corpus.parent / "shards", *flags)
    return corpus.parent / "shards"


@pytest.fixture(scope="session")
def pretrained(shards):
    harness.run(*samples.pretraining(shards, shards.parent / "run"), "--save_interval", 4)
    return shards.parent / "run"


@pytest.fixture(scope="session")
def squad(tmp_path_factory):
    return samples.write_squad(tmp_path_factory.mktemp("squad") / "squad.json", samples.questions())


@pytest.fixture(scope="session", params=["pretrain", "finetune"])
def command(request, shards, pretrained, squad):
    """Each trainer's command line, as a function of the output folder."""
    if request.param == "pretrain":
        return lambda output, **sizes: samples.pretraining(shards, output, **sizes)
    return lambda output, **sizes: samples.finetuning(pretrained, squad, output, **sizes)
