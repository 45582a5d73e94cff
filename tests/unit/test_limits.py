import pytest

from raymx.limits import cgroup_limits


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": "1000"}),
        ("0::/pods/mine", {"pods/mine/memory.max": "max", "pods/memory.max": "1000"}),
        ("5:cpu:/docker/abc\n4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000"}),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "1000", "memory/memory.limit_in_bytes": "9999"}),
    ],
    ids=["v2", "v2, a group above", "v1 in a container", "v1 on the host"],
)
def test_a_containers_memory_is_seen_under_both_versions_of_cgroups(groups, files, tmp_path):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{at}": each for at, each in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(cgroup_limits(tmp_path)) == 1000
