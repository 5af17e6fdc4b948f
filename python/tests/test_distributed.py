"""`DistributedDataParallel` and collectives, on processes that talk over the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks.py")


@pytest.mark.parametrize(
    ("case", "count"),
    [
        ("trains_as_ddp", 1),
        ("trains_as_ddp", 2),
        ("trains_as_ddp", 3),
        ("shards_the_optimizers_state", 2),
        ("shards_the_optimizers_state", 3),
        ("buckets_are_reduced_during_the_backward_pass", 2),
        ("plain_calls_may_come_before_and_after", 2),
        ("a_reentrant_checkpoint_around_the_model", 2),
        ("two_models_and_a_gradient_penalty", 2),
        ("collectives_equal_pytorchs", 1),
        ("collectives_equal_pytorchs", 3),
        ("ranks_may_take_different_branches", 2),
        ("a_failed_launch_changes_no_rank", 2),
        ("a_failed_launch_with_a_branch_changes_no_rank", 2),
        ("ranks_that_train_different_parameters_are_told_so", 2),
        ("a_rank_that_dies_fails_the_others", 2),
        ("refusals_name_their_cause_and_leave_ddp_usable", 2),
    ],
)
def test_ranks(case, count, tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, RANKS, case, str(rank), str(count), tmp_path / "store"],
            # NCCL lets ranks share a GPU if it takes them for different hosts.
            env=os.environ | loopback | {"NCCL_HOSTID": f"rank{rank}"},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * count, "\n".join(errors)
